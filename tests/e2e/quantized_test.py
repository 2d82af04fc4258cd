"""A model in each quantized format computes what transformers does with its dequantized weights.

The reference is exact: float32 throughout. Baton rounds a quantized matrix's inputs, so it may be
off by twice as much as transformers is when it rounds them the same way:

- The CPU rounds each 32 inputs to 8-bit integers, except for FP8 weights.
- A GPU computes in bfloat16, and rounds each token's inputs to FP8 for FP8 weights without blocks.

Each test starts its own small server, so with pytest-xdist they can share a GPU: `-n 12`.
"""

import contextlib
import copy
import functools
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tests.support.commands import FREE_PORTS, error_of
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    Run,
    compare,
    complete,
    reference_logprobs,
)
from tests.support.quantized_models import input_rounding, rounded_logprobs
from tests.support.quantizers import FORMATS
from tests.support.server import Argument, Server, serve, write_dummy_model
from tests.support.tiny_models import VOCAB_SIZE, random_tokens, randomize

# Half the intermediate size is three and a half groups of 128, so two shards cut through one.
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 512,
    "intermediate_size": 896,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
SMALL_SERVER = ("--max-num-seqs", 2, "--max-num-batched-tokens", 256, "--kv-cache-tokens", 512)
# Decoding and long prompts take different kernels.
PROMPT_LENGTHS = [3, 200]
MAX_RESIDENT_RATIO = 1.15


def projections(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


@functools.cache
def plain_model() -> PreTrainedModel:
    """In float32, with values that bfloat16 holds."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.float32)
    randomize(model, seed=0)
    generator = torch.Generator().manual_seed(1)
    for module in projections(model).values():
        # Neighbouring groups differ in size, so that the wrong one's scale would show.
        rows, cols = module.weight.shape
        sizes = 0.25 + 1.25 * torch.rand(rows, cols // 32, generator=generator)
        module.weight.mul_(sizes.repeat_interleave(32, 1))
    # A tied table would otherwise make each token predict itself.
    model.model.norm.weight[::2] *= -1
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def write_model(name: str, folder: Path) -> PreTrainedModel:
    """Returns the model that the files stand for."""
    model = copy.deepcopy(plain_model())
    tensors = {key: value.bfloat16() for key, value in model.named_parameters()}
    for prefix, module in projections(model).items():
        del tensors[f"{prefix}.weight"]
        packed, module.weight.data = FORMATS[name].quantize(module.weight.data)
        tensors |= {f"{prefix}.{suffix}": value.contiguous() for suffix, value in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    config = CONFIG | {"quantization_config": FORMATS[name].config}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def with_swapped_columns(model: PreTrainedModel) -> PreTrainedModel:
    """As if 128 columns of the last matrix alone had their nibbles in the wrong order."""
    model = copy.deepcopy(model)
    columns = model.model.layers[-1].mlp.down_proj.weight[:, :128]
    columns.copy_(columns.unflatten(1, (-1, 2)).flip(2).flatten(1))
    return model


def start(folder: Path, *flags: Argument) -> contextlib.AbstractContextManager[Server]:
    return serve(folder, *SMALL_SERVER, *flags)


def run_prompts(server: Server) -> list[Run]:
    tokens = random_tokens(max(PROMPT_LENGTHS))
    return [complete(server, tuple(tokens[-length:])) for length in PROMPT_LENGTHS]


def resident_mebibytes(server: Server) -> float:
    """At most; the log rounds to a tenth."""
    (size,) = re.findall(r"Weights take ([\d.]+) MiB", server.log())
    return float(size) + 0.05


def check(model: PreTrainedModel, name: str, runs: list[Run]) -> str:
    """Returns by how much the runs differ from the reference."""
    exact = reference_logprobs(model, runs)
    errors = compare(runs, exact, rounded_logprobs(model, runs, input_rounding(name)))
    bound = max(CPU_TOLERANCE, ROUNDING_ALLOWANCE * errors.transformers)
    misread = reference_logprobs(with_swapped_columns(model), runs)
    control = compare(runs, misread, misread).baton
    summary = f"logprobs off by {errors.baton:.2e}, bound {bound:.2e}, control {control:.2e}"
    assert errors.baton <= bound, summary
    assert errors.shortfall <= bound, summary
    assert control > bound, summary
    return summary


@pytest.mark.parametrize("name", FORMATS)
def test_format(name: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    model = write_model(name, tmp_path)
    with start(tmp_path, *FORMATS[name].flags) as server:
        runs = run_prompts(server)
        ratio = resident_mebibytes(server) * 2**20 / (tmp_path / "model.safetensors").stat().st_size
    summary = check(model, name, runs)
    # Standard error is the stream that pytest-xdist lets through.
    with capsys.disabled():
        print(f"\n{name}: {summary}; at most {ratio:.2f} of the file is resident", file=sys.stderr)
    # Rounding to FP8 halves all but the table.
    assert ratio <= MAX_RESIDENT_RATIO * (0.5 if FORMATS[name].config is None else 1)


@pytest.mark.skipif(not ON_CPU, reason="needs several GPUs, and the cuts are the same")
@pytest.mark.parametrize(
    ("name", "shards"),
    [("awq", 2), ("gptq-act-order", 2), ("gptq-act-order", 3), ("fp8-block", 4), ("nvfp4", 3)],
)
def test_shards_that_cut_through_groups(name: str, shards: int, tmp_path: Path) -> None:
    model = write_model(name, tmp_path)
    with start(tmp_path, *FORMATS[name].flags, "--tensor-parallel-size", shards) as server:
        runs = run_prompts(server)
    check(model, name, runs)


def test_both_versions_of_gptq_give_the_same_bits(tmp_path: Path) -> None:
    write_model("gptq", tmp_path)
    with start(tmp_path, "--deterministic") as server:
        expected = run_prompts(server)

    path = tmp_path / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    # The first version stores each zero point less one.
    save_file({k: v + 0x11111111 if k.endswith("qzeros") else v for k, v in tensors.items()}, path)
    assert "check sym and checkpoint_format" in error_of("worker", tmp_path, *FREE_PORTS)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('format": "gptq"', 'format": "gptq_v2"'))
    with start(tmp_path, "--deterministic") as server:
        assert run_prompts(server) == expected


@pytest.mark.parametrize(("name", "bits"), [("nvfp4", 4.5), ("q4_k_m", 6.5625)])
def test_dummy_weights(name: str, bits: float, tmp_path: Path) -> None:
    """`bits` is that of the widest encoding."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    write_dummy_model(tmp_path, **sizes, num_key_value_heads=8, max_position_embeddings=256)
    with start(tmp_path, "--load-format", "dummy", "--quantization", name) as server:
        (run,) = run_prompts(server)[:1]
        resident = resident_mebibytes(server)
    layers, tables = 2 * 512 * (4 * 512 + 3 * 2048), 2 * 512 * 512
    assert resident * 2**20 <= MAX_RESIDENT_RATIO * (layers * bits / 8 + tables * 2)
    assert all(-10 < logprob < 0 for top in run.logprobs for logprob in top.values())
