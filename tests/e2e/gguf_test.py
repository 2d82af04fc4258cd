"""Tiny GGUF models compute what transformers computes with the weights that `gguf` decodes.

Between them they have every family, tensor type and kind of RoPE. Rounding is the only licence to
differ, so the bound is measured: transformers runs again with the device's rounding, which on the
CPU is of a quantized matrix's input to 8 bits and on a GPU is bfloat16, and Baton's logprobs may be
off by twice as much as that run's.
"""

import copy
import json
import math
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.commands import error_of, output_of
from tests.support.gguf_models import (
    PLAIN_TYPES,
    QUANTIZED_TYPES,
    Tensor,
    Type,
    architecture_of,
    gguf_name,
    is_transposed,
    metadata_of,
    random_matrix,
    stored_rows,
    write_gguf,
)
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    compare,
    complete,
    reference_logprobs,
)
from tests.support.server import device, serve

VOCAB_SIZE = 320
WINDOW = 21
PROMPT_LENGTHS = [9, 70]
NUM_NEW_TOKENS = 16
SMALL_SERVER = (
    *("--max-model-len", 128, "--kv-cache-tokens", 256),
    *("--max-num-seqs", 2, "--max-num-batched-tokens", 48),
    *(("--threads", 1) if ON_CPU else ("--dtype", "bfloat16")),
)


@dataclass(frozen=True)
class Case:
    config: dict
    # Matrices take these in turn.
    types: list[Type]
    # Beyond the sizes, and without the architecture's prefix.
    metadata: dict = field(default_factory=dict)
    tensors_per_part: int = 0


def llama_like(model_type: str, rope: dict | None = None, **fields) -> dict:
    return {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | (rope or {}),
    } | fields


def gpt2(**fields) -> dict:
    sizes = {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_inner": 512, "n_positions": 128}
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    return {"model_type": "gpt2", "layer_norm_epsilon": 1e-3} | sizes | ids | fields


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 6.0,
}
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
    "rope.scaling.yarn_beta_fast": 6.0,
    "rope.scaling.yarn_ext_factor": 1.0,
}
WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
FAMILIES = {
    "llama": llama_like("llama"),
    "qwen2": llama_like("qwen2", tie_word_embeddings=True),
    "qwen3": llama_like("qwen3", head_dim=128),
    "gpt2": gpt2(),
}

CASES = {
    # One family for each quantized type.
    **{
        f"{family}-{type.name}": Case(FAMILIES[family], [type])
        for type, family in zip(QUANTIZED_TYPES, [*FAMILIES] * 4, strict=False)
    },
    # With no rounding on the CPU, these hold the metadata to a far tighter bound.
    "llama-F16-llama3-rope-biases": Case(
        llama_like("llama", LLAMA3_ROPE, attention_bias=True, mlp_bias=True, head_dim=128),
        [Type.F16],
    ),
    "mistral-BF16-window-linear": Case(
        llama_like("mistral", {"rope_type": "linear", "factor": 2.0}, sliding_window=WINDOW),
        [Type.BF16],
        {"attention.sliding_window": WINDOW, "rope.scale_linear": 2.0, "expert_count": 0},
    ),
    "qwen2-F32-yarn-window-pattern": Case(
        llama_like("qwen2", YARN, **WINDOWS),
        [Type.F32],
        YARN_KEYS
        | {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]},
    ),
    # As in llama.cpp, the first of these factors multiplies YaRN's own and the second is ignored.
    "qwen3-F32-yarn-attn-factors": Case(
        llama_like(
            "qwen3", YARN | {"attention_factor": 0.7 * (1 + 0.1 * math.log(4))}, head_dim=64
        ),
        [Type.F32],
        YARN_KEYS | {"rope.scaling.attn_factor": 0.7, "rope.scaling.yarn_attn_factor": 0.878},
    ),
    "gpt2-plain-untied": Case(gpt2(tie_word_embeddings=False), PLAIN_TYPES),
    "llama-mixed-split": Case(
        FAMILIES["llama"], [*QUANTIZED_TYPES[::-1], Type.F16], tensors_per_part=8
    ),
}


def round_to_8_bits(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    blocks = inputs[0].unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)


class Model:
    """A case's metadata and tensors, and transformers with the same weights."""

    def __init__(self, name: str) -> None:
        self.case = case = CASES[name]
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        prefix = architecture_of(case.config)
        extras = {f"{prefix}.{key}": value for key, value in case.metadata.items()}
        self.metadata = metadata_of(case.config) | extras
        self.tensors: dict[str, Tensor] = {}
        config = transformers.AutoConfig.for_model(**copy.deepcopy(case.config))
        self.reference = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.reference.requires_grad_(False)
        for parameter_name, parameter in self.reference.named_parameters():
            self._fill(parameter_name, parameter.T if is_transposed(parameter_name) else parameter)
        if case.config.get("rope_parameters", {}).get("rope_type") == "llama3":
            scaled = self.reference.model.rotary_emb.inv_freq.numpy()
            plain = 500.0 ** -np.linspace(0, 1, len(scaled), endpoint=False)
            self.tensors["rope_freqs.weight"] = Tensor.of((plain / scaled).astype(np.float32))

    def _fill(self, name: str, parameter: torch.Tensor) -> None:
        """Layers keep their input's scale, and logits get a standard deviation of about 3."""
        if parameter.dim() == 1:
            values = self.rng.normal(0 if name.endswith(".bias") else 1, 0.3, len(parameter))
            tensor = Tensor.of(values.astype(np.float32))
        else:
            rows, cols = parameter.shape
            gain = 1 if ".layers." in name or ".h." in name else 3
            num_matrices = sum(tensor.data.ndim == 2 for tensor in self.tensors.values())
            type = self.case.types[num_matrices % len(self.case.types)]
            tensor = random_matrix(type, rows, cols, gain / math.sqrt(cols), self.rng)
        self.tensors[gguf_name(self.case.config, name)] = tensor
        rows = stored_rows(self.case.config, name, len(parameter))
        parameter[rows] = torch.tensor(tensor.values())

    def write(self, folder: Path) -> Path:
        path = folder / "tiny.gguf"
        return write_gguf(path, self.metadata, self.tensors, self.case.tensors_per_part)

    def rounded_reference(self) -> torch.nn.Module:
        reference = copy.deepcopy(self.reference)
        if not ON_CPU:
            for parameter in reference.parameters():
                parameter.data = parameter.data.bfloat16()
            return reference
        for name, module in reference.named_modules():
            if isinstance(module, torch.nn.Linear | transformers.Conv1D):
                stored_name = gguf_name(self.case.config, f"{name}.weight")
                tensor = self.tensors.get(stored_name, self.tensors["token_embd.weight"])
                if tensor.type not in PLAIN_TYPES:
                    module.register_forward_pre_hook(round_to_8_bits)
        return reference


def logprobs_of(reference: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    return reference(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def root_mean_square(errors: torch.Tensor) -> float:
    return errors.square().mean().sqrt().item()


def check_against_transformers(model: Model, path: Path, *flags) -> None:
    prompts = [tuple(model.rng.integers(0, VOCAB_SIZE, size).tolist()) for size in PROMPT_LENGTHS]
    with serve(path, *SMALL_SERVER, *flags) as server:
        runs = [complete(server, prompt, NUM_NEW_TOKENS) for prompt in prompts]
    rounded = reference_logprobs(model.rounded_reference(), runs)
    errors = compare(runs, reference_logprobs(model.reference, runs), rounded)
    bound = max(ROUNDING_ALLOWANCE * errors.transformers, CPU_TOLERANCE)
    print(f"logprobs off by {errors.baton:.2e}, bound {bound:.2e}")
    assert errors.baton <= bound
    assert errors.shortfall <= 2 * bound

    # The typical error is held to the same rule. It is far steadier than the worst.
    ids = torch.tensor([list(top) for run in runs for top in run.logprobs])
    reported = torch.tensor([list(top.values()) for run in runs for top in run.logprobs])

    def typical_error(logprobs: torch.Tensor) -> float:
        return root_mean_square(logprobs - reference_logprobs(model.reference, runs).gather(1, ids))

    typical_bound = max(ROUNDING_ALLOWANCE * typical_error(rounded.gather(1, ids)), CPU_TOLERANCE)
    print(f"typically by {typical_error(reported):.2e}, bound {typical_bound:.2e}")
    assert typical_error(reported) <= typical_bound

    # The bounds are tight enough to show one misread block in each row of one matrix.
    matrices = [
        p for name, p in model.reference.named_parameters() if "mlp" in name and p.dim() == 2
    ]
    matrices[-1][:, :32] *= -1
    worst = compare(runs, reference_logprobs(model.reference, runs), rounded).baton
    print(f"a misread block: {worst:.2e}, typically {typical_error(reported):.2e}")
    assert worst > bound or typical_error(reported) > typical_bound


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, tmp_path):
    model = Model(name)
    check_against_transformers(model, model.write(tmp_path))


@pytest.mark.skipif(not ON_CPU, reason="needs several GPUs")
@pytest.mark.parametrize(
    ("name", "size"), [("llama-mixed-split", 2), ("gpt2-Q4_K", 3), ("qwen2-Q6_K", 4)]
)
def test_shards_match_transformers(name, size, tmp_path):
    model = Model(name)
    last_part = sorted(model.write(tmp_path).parent.iterdir())[-1]
    check_against_transformers(model, last_part, "--tensor-parallel-size", size)


def perplexity(model: Path, text: Path, *flags) -> dict:
    command = ("perplexity", model, "--text", text, "--device", device(), "--json")
    return json.loads(output_of(*command, *flags))


# The last takes several steps, both before and after scoring begins.
@pytest.mark.parametrize(("context", "num_chunks"), [(3, 20), (37, 3), (1100, 1)])
def test_perplexity_scores_the_second_half_of_each_chunk(context, num_chunks, tmp_path):
    model = Model("qwen2-F32-yarn-window-pattern")
    model.metadata["qwen2.context_length"] = 2048
    # With no tokenizer, bytes are tokens.
    text = bytes(model.rng.integers(32, 127, num_chunks * context + context // 2).tolist())
    (tmp_path / "text").write_bytes(text)
    result = perplexity(model.write(tmp_path), tmp_path / "text", "--ctx-size", context)

    def losses_of(reference: torch.nn.Module) -> torch.Tensor:
        losses = []
        for start in range(0, num_chunks * context, context):
            chunk = list(text[start : start + context])
            logprobs = logprobs_of(reference, chunk)
            losses += [-logprobs[i, chunk[i + 1]] for i in range(context // 2, context - 1)]
        return torch.stack(losses)

    exact = losses_of(model.reference)
    rounding = root_mean_square(losses_of(model.rounded_reference()) - exact)
    bound = max(ROUNDING_ALLOWANCE * rounding, CPU_TOLERANCE)
    assert (result["tokens"], result["chunks"]) == (len(exact), num_chunks)
    assert math.log(result["perplexity"]) == pytest.approx(exact.mean().item(), abs=bound)
    spread = exact.std(correction=0).item() / math.sqrt(len(exact) - 1)
    assert result["standard_error"] / result["perplexity"] == pytest.approx(spread, abs=bound)


@pytest.fixture(scope="module")
def sound() -> Model:
    return Model("llama-Q4_0")


def test_perplexity_reads_text_however_it_was_saved_and_refuses_what_it_cannot_score(
    sound, tmp_path
):
    model, text = sound.write(tmp_path), tmp_path / "text"
    text.write_bytes(b"One line,\nand then another.")
    plain = perplexity(model, text)
    assert (plain["ctx_size"], plain["chunks"]) == (27, 1)
    text.write_bytes(b"\xef\xbb\xbfOne line,\r\nand then another.\r\n")
    assert perplexity(model, text) == plain
    for saved in (
        b'{"text": "One line,\\nand then another."}\n',
        b"One line,\rand then another.\r",
    ):
        (tmp_path / "other").write_bytes(saved)
        assert perplexity(model, tmp_path / "other") == plain
    assert perplexity(model, text, "--ctx-size", 5, "--chunks", 2)["tokens"] == 4

    command = ("perplexity", model, "--text")
    assert "has 27 tokens, and one chunk takes 28" in error_of(*command, text, "--ctx-size", 28)
    assert "model's context of 256" in error_of(*command, text, "--ctx-size", 257)
    assert "--text: cannot open" in error_of(*command, tmp_path / "gone")
    text.write_bytes(b"caf\xe9 au lait")
    assert "not UTF-8 at byte 3" in error_of(*command, text)
    text.write_bytes(b"")
    assert "has 0 tokens" in error_of(*command, text)

    text.write_bytes(b"Some text.")
    damaged = sound.tensors | {"output_norm.weight": Tensor.of(np.full(256, np.nan, np.float32))}
    write_gguf(model, sound.metadata, damaged)
    assert "are not finite" in error_of(*command, text, "--device", device())


def test_an_ignored_yarn_factor_is_named(tmp_path):
    with serve(Model("qwen3-F32-yarn-attn-factors").write(tmp_path), *SMALL_SERVER) as server:
        assert "qwen3.rope.scaling.yarn_attn_factor is ignored" in server.log()


def load_error(path: Path, *flags) -> str:
    error = error_of("worker", path, "--device", "cpu", "--grpc-port", 0, *flags)
    assert path.parent.name in error
    return error


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", '"mamba" is not supported; Baton serves gpt2, llama'),
        ("general.type", "adapter", 'general.type "adapter" is not supported'),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", 1, "tensor blk.1.attn_k.weight has no place"),
        ("llama.block_count", 3, "has no tensor blk.2.attn_norm.weight"),
        ("llama.attention.head_count", 0, "llama.attention.head_count must be from 1"),
        ("llama.attention.head_count", [4, 2], "llama.attention.head_count must be an integer"),
        ("llama.attention.head_count_kv", 1, "tensor blk.0.attn_k.weight has shape [128, 256]"),
        ("llama.feed_forward_length", 256, "tensor blk.0.ffn_gate.weight has shape [512, 256]"),
        ("llama.vocab_size", 300, "tensor token_embd.weight has shape [320, 256]"),
        ("llama.attention.value_length", 32, "llama.attention.value_length 32 is not supported"),
        ("llama.rope.dimension_count", 32, "llama.rope.dimension_count 32 is not supported"),
        ("llama.rope.scaling.type", "longrope", '"longrope" is not supported'),
        ("llama.rope.freq_base", math.nan, "llama.rope.freq_base must be above 0"),
        ("llama.expert_count", 8, "llama.expert_count 8 is not supported"),
        ("llama.attention.causal", False, "llama.attention.causal false is not supported"),
        ("llama.final_logit_softcapping", 30.0, "llama.final_logit_softcapping 30.0 is not"),
        ("general.sampling.top_p", 1.5, "top_p must be from 0 to 1"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_named(sound, tmp_path, key, value, message):
    path = write_gguf(tmp_path / "m.gguf", sound.metadata | {key: value}, sound.tensors)
    assert message in load_error(path)


@pytest.mark.parametrize(
    ("name", "type", "shape", "message"),
    [
        ("blk.1.ffn_up.weight", Type.IQ2_XXS, (512, 66), "has type IQ2_XXS, which is not"),
        ("blk.1.ffn_up.weight", Type.Q8_0, (256, 544), "has shape [256, 512], but the metadata"),
        ("blk.0.attn_norm.weight", Type.Q8_0, (272,), "has type Q8_0, but a vector must be"),
        ("blk.0.ffn_gate_inp.weight", Type.F32, (8, 1024), "has no place in a dense llama"),
        ("output.bias", Type.F32, (4 * VOCAB_SIZE,), "has no place in a dense llama"),
        ("rope_freqs.weight", Type.F32, (4 * 32,), "must hold finite numbers above 0"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(sound, tmp_path, name, type, shape, message):
    tensors = sound.tensors | {name: Tensor(type, np.zeros(shape, np.uint8))}
    assert f"{name} {message}" in load_error(
        write_gguf(tmp_path / "m.gguf", sound.metadata, tensors)
    )


# After a matrix's name come its rank, its two sizes, its type and its offset.
MATRIX = b"blk.1.attn_v.weight"


@pytest.mark.parametrize(
    ("after", "skip", "format", "value", "message"),
    [
        (b"", 0, "4s", b"GGML", "not a GGUF file"),
        (b"GGUF", 0, "<I", 1, "GGUF version 1 is not supported"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**63, "header is damaged"),
        (b"GGUF", 12, "<Q", 2**63, "header is damaged"),
        (b"GGUF", 20, "<Q", 2**64 - 1, "ends inside metadata entry 0"),
        (b"general.architecture", 4, "<Q", 2**40, "ends inside general.architecture"),
        (b"llama.block_count", 0, "<I", 13, "llama.block_count has the unknown type 13"),
        (MATRIX, 0, "<I", 5, "tensor blk.1.attn_v.weight has 5 dimensions"),
        (MATRIX, 4, "<Q", 2**62, "blk.1.attn_v.weight has the impossible shape"),
        (MATRIX, 4, "<Q", 250, "blk.1.attn_v.weight has rows of 250 values"),
        (MATRIX, 12, "<Q", 2**24, "blk.1.attn_v.weight runs past the end"),
        (MATRIX, 20, "<I", 999, "blk.1.attn_v.weight has type number 999"),
        (MATRIX, 24, "<Q", 2**64 - 32, "blk.1.attn_v.weight runs past the end"),
        (MATRIX, 24, "<Q", 33, "blk.1.attn_v.weight has the offset 33"),
        (MATRIX, 24, "<Q", 32, "overlaps tensor blk.1.attn_v.weight"),
        (MATRIX, -8, "c", b"k", "blk.1.attn_k.weight appears twice"),
    ],
)
def test_a_damaged_field_is_named(sound, tmp_path, after, skip, format, value, message):
    path = sound.write(tmp_path)
    data = bytearray(path.read_bytes())
    struct.pack_into(format, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    assert message in load_error(path)


def test_a_file_cut_anywhere_is_refused(sound, tmp_path):
    path = sound.write(tmp_path)
    data = path.read_bytes()
    for size in [*range(4, data.index(MATRIX), 151), len(data) // 2]:
        path.write_bytes(data[:size])
        assert "cut short" in load_error(path), size
    path.write_bytes(data[:-1])
    assert "tensor output.weight runs past the end" in load_error(path)


def test_the_parts_of_a_split_model_must_belong_together(sound, tmp_path):
    first = write_gguf(tmp_path / "m.gguf", sound.metadata, sound.tensors, tensors_per_part=8)
    _, second, third = sorted(tmp_path.iterdir())
    renamed = tmp_path / "renamed.gguf"
    renamed.symlink_to(first)
    assert "its name must end with -00001-of-00003.gguf" in load_error(renamed)
    third.replace(second)
    assert f"{second} holds part 3 of 3" in load_error(first)
    second.unlink()
    assert f"cannot read {second}" in load_error(first)


def test_a_file_is_known_by_its_contents_and_served_as_it_is(sound, tmp_path):
    path = sound.write(tmp_path).rename(tmp_path / "sha256-1f2e")
    assert "served in its own types" in load_error(path, "--quantization", "fp8")
