"""Draws a combination of features from a seed, and writes the files of its tiny model."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file
from transformers import PreTrainedModel

from tests.support.adapters import write_adapter
from tests.support.cluster import write_random_model
from tests.support.dequantizers import dequantize, read_tensors
from tests.support.gguf_conversion import ARCHITECTURES, convert_model
from tests.support.parity import ON_CPU, load_reference
from tests.support.quantize import SAMPLE_TOKENS, quantize, write_text
from tests.support.quantized_models import Rounding, input_rounding, write_quantized
from tests.support.quantizers import FORMATS
from tests.support.server import Argument
from tests.support.tiny_models import TINY_MODELS, VOCAB_SIZE, write_tiny_model

ADAPTER = "tuned"
END_TOKEN = 256  # After the tokens of the bytes.
MAX_CONTEXT = 4096

# Every format can hold these sizes.
_FIELDS = {
    "intermediate_size": 256,
    "max_position_embeddings": MAX_CONTEXT,
    "eos_token_id": END_TOKEN,
}
_DEEPSEEK_YARN = TINY_MODELS["deepseek-v2-groups-yarn"].config["rope_scaling"]
# One of TINY_MODELS for each family, and what else it needs for those sizes.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama-defaults": {},
    "mistral-window-linear": {"hidden_size": 256, "num_attention_heads": 4},
    "qwen2-window-on-last-layers": {},
    "qwen3-defaults": {"tie_word_embeddings": False},
    "gemma2": {},
    "gemma3-old-layout": {},
    "phi3-short-factors-window": {
        "original_max_position_embeddings": MAX_CONTEXT,
        "max_position_embeddings": 2 * MAX_CONTEXT,
    },
    "gpt2": {"n_positions": MAX_CONTEXT},
    "gpt-neox": {},
    "opt": {},
    "mixtral": {},
    "qwen2-moe-dense-layer-window-stacked": {},
    "qwen3-moe": {},
    "deepseek-v2-groups-yarn": {
        "rope_scaling": _DEEPSEEK_YARN | {"original_max_position_embeddings": MAX_CONTEXT // 4}
    },
    "deepseek-v3": {},
}
_GGUF_TYPES = [Type.F16, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.MXFP4]
_GGUF = "gguf-"
# "mixed" names Llama's matrices.
_QUANTIZED = [name for name in FORMATS if name != "mixed"]


@dataclass(frozen=True)
class Combination:
    family: str
    format: str  # "plain", "e8p", one of FORMATS, or "gguf-" and a type.
    ranks: int
    adapter: bool
    grammar: bool
    speculation: str | None  # The method.
    prefix_cache: bool
    preemption: str | None  # "recompute", or "swap" with a host tier.
    split: bool
    migration: str | None  # The worker is made to "drain", or to "crash".
    step_tokens: int

    @property
    def model_type(self) -> str:
        return str(TINY_MODELS[self.family].config["model_type"])

    @property
    def has_experts(self) -> bool:
        return any(part in self.model_type for part in ("moe", "mixtral", "deepseek"))

    def can_run(self) -> bool:
        """Whether Baton takes it, as docs/combining.md says, and its files can be written here."""
        if self.format.startswith(_GGUF):
            return self.model_type in ARCHITECTURES
        if self.format == "e8p":
            return self.ranks == 1 and not self.has_experts and self.model_type != "gpt_neox"
        if self.format == "gptq-act-order" and self.has_experts and not ON_CPU:
            return False
        return self.format == "plain" or not TINY_MODELS[self.family].new_tensor_layout

    def __str__(self) -> str:
        return " ".join(
            name if value is True else f"{name}={value}"
            for name, value in vars(self).items()
            if value
        )


def draw(seed: int) -> Combination:
    rng = random.Random(seed)
    gguf = [_GGUF + type.name for type in _GGUF_TYPES]
    while True:
        combination = Combination(
            family=rng.choice(list(FAMILIES)),
            format=rng.choice([*3 * ["plain"], *2 * ["e8p"], *_QUANTIZED, *gguf]),
            ranks=rng.choice([1, 2]),
            adapter=rng.random() < 0.6,
            grammar=rng.random() < 0.6,
            speculation=rng.choice([None, "ngram", "draft_model"]),
            prefix_cache=rng.random() < 0.6,
            preemption=rng.choice([None, "recompute", "swap"]),
            split=rng.random() < 0.5,
            migration=rng.choice([None, "drain", "crash"]),
            step_tokens=rng.choice([23, 64, 512]),
        )
        if combination.can_run():
            return combination


@dataclass(frozen=True)
class Weights:
    path: Path
    flags: list[Argument]  # Those that load them, with any adapter.
    # transformers with the values that the files stand for, by the name of the adapter or "".
    references: dict[str, PreTrainedModel]
    rounding: Rounding | None


def _write_format(format: str, plain: Path, folder: Path) -> tuple[Path, PreTrainedModel]:
    """Returns what to serve, and its reference."""
    if format.startswith(_GGUF):
        reference = load_reference(plain, torch.float32)
        type = Type[format.removeprefix(_GGUF)]
        return convert_model(reference, folder / "tiny.gguf", type, split_latent=True), reference
    path = plain if format == "plain" else folder / "quantized"
    if format == "e8p":
        text = write_text(folder / "text", 4)
        quantize(plain, path, "e8p", "--text", text, "--ctx-size", SAMPLE_TOKENS)
        decoded = dequantize(read_tensors(path))
        save_file({k: v.contiguous() for k, v in decoded.items()}, plain / "model.safetensors")
    elif format != "plain":
        write_quantized(plain, path, format)
    return path, load_reference(plain, torch.float32)


def _adapted_modules(combination: Combination) -> str | list[str]:
    """All that can be adapted."""
    if combination.model_type.startswith("deepseek"):
        return ["o_proj"]
    return ["q_proj", "k_proj", "v_proj", "o_proj"] if combination.has_experts else "all-linear"


def write_weights(combination: Combination, folder: Path) -> Weights:
    format, fields = combination.format, _FIELDS | FAMILIES[combination.family]
    plain = write_tiny_model(combination.family, folder / "plain", **fields)
    path, base = _write_format(format, plain, folder)
    flags: list[Argument] = [*FORMATS[format].flags] if format in FORMATS else []
    references = {"": base}
    if combination.adapter:
        references[ADAPTER] = write_adapter(
            base, folder / ADAPTER, r=8, lora_alpha=16, target_modules=_adapted_modules(combination)
        )
        flags += ["--lora-modules", f"{ADAPTER}={folder / ADAPTER}"]
    has_float_inputs = format in ("plain", "e8p", _GGUF + Type.F16.name)
    return Weights(path, flags, references, None if has_float_inputs else input_rounding(format))


def speculation_flags(combination: Combination, folder: Path) -> list[Argument]:
    """Also writes any draft model, which is small enough to pay."""
    if combination.speculation is None:
        return []
    config = {"method": combination.speculation, "num_speculative_tokens": 4}
    if combination.speculation == "draft_model":
        sizes = {"heads": 1, "kv_heads": 1, "num_layers": 1, "hidden_size": 16}
        config["model"] = str(write_random_model(folder, 0, vocab_size=VOCAB_SIZE, **sizes))
    return ["--speculative-config", json.dumps(config)]
