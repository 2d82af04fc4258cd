"""The families beyond Llama's kin, from GGUF, quantized and with adapters.

The reference is transformers with the weights that the files stand for. As in quantized_test.py,
Baton may be off by twice as much as transformers is when it rounds as the device does.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from tests.e2e.lora_test import run_together
from tests.support.adapters import write_adapter
from tests.support.commands import FREE_PORTS, error_of
from tests.support.gguf_conversion import convert_model
from tests.support.gguf_models import Type
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    Run,
    compare,
    complete,
    load_reference,
    reference_logprobs,
)
from tests.support.quantized_models import round_to_int8, rounded_logprobs, write_quantized
from tests.support.server import serve
from tests.support.tiny_models import random_tokens, write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL_SERVER = (
    *("--max-model-len", 128, "--kv-cache-tokens", 512),
    *("--max-num-seqs", 4, "--max-num-batched-tokens", 48),
    *(("--threads", 1) if ON_CPU else ("--dtype", "bfloat16")),
)
QWEN2_MOE = "qwen2-moe-dense-layer-window-stacked"
DEEPSEEK_V2 = "deepseek-v2-groups-yarn"


def start(model: Path, size: int, *flags):
    flags += ("--tensor-parallel-size", size)
    return serve(model, *SMALL_SERVER, *flags, env={"BATON_SHARE_GPU": "1"})


def run_prompts(model: Path, size: int = 1) -> list[Run]:
    with start(model, size) as server:
        return [complete(server, tuple(random_tokens(length)), 12) for length in (3, 70)]


def check(reference: PreTrainedModel, runs: list[Run], is_integer: bool = False) -> None:
    rounded = rounded_logprobs(reference, runs, round_to_int8 if ON_CPU and is_integer else None)
    errors = compare(runs, reference_logprobs(reference, runs), rounded)
    bound = max(CPU_TOLERANCE, ROUNDING_ALLOWANCE * errors.transformers)
    print(f"logprobs off by {errors.baton:.2e}, bound {bound:.2e}")
    assert errors.baton <= bound
    assert errors.shortfall <= 2 * bound

    # The bound is tight enough to show two experts of one layer mixed up.
    stacks = [p for name, p in reference.named_parameters() if name.endswith("experts.down_proj")]
    if stacks:
        stacks[-1].data[[0, 1]] = stacks[-1].data[[1, 0]]
        assert compare(runs, reference_logprobs(reference, runs), rounded).baton > bound


@pytest.mark.parametrize(
    ("name", "type", "size"),
    [
        ("qwen3-moe", Type.Q4_0, 2),
        (QWEN2_MOE, Type.F32, 1),
        ("mixtral", Type.F32, 1),
        (DEEPSEEK_V2, Type.F32, 1),
        (DEEPSEEK_V2, Type.Q8_0, 1),
        ("deepseek-v3", Type.Q5_1, 2),
        ("gemma2", Type.F32, 1),
        ("gemma3-old-layout", Type.F32, 1),
        ("phi3-long-factors-partial", Type.F32, 1),
        ("gpt-neox", Type.F32, 1),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_gguf(name: str, type: Type, size: int, tmp_path: Path) -> None:
    reference = load_reference(write_tiny_model(name, tmp_path), torch.float32)
    path = convert_model(reference, tmp_path / "tiny.gguf", type, split_latent=type != Type.Q8_0)
    check(reference, run_prompts(path, size), is_integer=type != Type.F32)


@pytest.mark.parametrize(
    ("name", "format", "size"),
    [("qwen3-moe", "awq", 1), ("mixtral", "nvfp4", 2), ("deepseek-v3", "fp8-block", 2)],
)
def test_quantized_experts(name: str, format: str, size: int, tmp_path: Path) -> None:
    plain = write_tiny_model(name, tmp_path / "plain")
    write_quantized(plain, tmp_path, format)
    check(load_reference(plain, torch.float32), run_prompts(tmp_path, size), format != "fp8-block")


@pytest.mark.parametrize(
    ("name", "modules", "size"),
    [
        ("gpt-neox", "all-linear", 2),
        ("phi3-short-factors-window", "all-linear", 1),
        ("qwen3-moe", ["q_proj", "v_proj"], 1),
    ],
)
def test_adapter(name: str, modules, size: int, tmp_path: Path) -> None:
    folder = write_tiny_model(name, tmp_path / "base")
    base = load_reference(folder, torch.float32)
    reference = write_adapter(base, tmp_path / "tuned", r=8, lora_alpha=16, target_modules=modules)
    with start(folder, size, "--lora-modules", f"tuned={tmp_path / 'tuned'}") as server:
        runs = run_together(server, ["tuned"])
    check(reference, runs["tuned"])


@pytest.mark.parametrize("module", ["self_attn.q_proj", "mlp.shared_experts.up_proj"])
def test_an_adapter_is_refused_where_it_cannot_apply(module: str, tmp_path: Path) -> None:
    """The files are written here, since some versions of PEFT rewrite a mixture's targets."""
    folder, rank = write_tiny_model(DEEPSEEK_V2, tmp_path / "base"), 8
    rows, cols = load_file(folder / "model.safetensors")[f"model.layers.1.{module}.weight"].shape
    prefix = f"base_model.model.model.layers.1.{module}"
    tensors = {
        f"{prefix}.lora_A.weight": torch.ones(rank, cols),
        f"{prefix}.lora_B.weight": torch.ones(rows, rank),
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    flags = ("--device", "cpu", "--lora-modules", f"tuned={tmp_path}")
    assert f"1.{module} cannot be adapted" in error_of("worker", folder, *FREE_PORTS, *flags)
