"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter lays them out."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

PLAIN_TYPES = [Type.F32, Type.F16, Type.BF16]
# The byte offset of a block's float16 factor. If it has a second one for its mins, that follows,
# and the number is the ratio between the two that centres the values on zero.
_FACTORS: dict[Type, tuple[int, float | None]] = {
    Type.Q4_0: (0, None),
    Type.Q4_1: (0, -7.5),
    Type.Q5_0: (0, None),
    Type.Q5_1: (0, -15.5),
    Type.Q8_0: (0, None),
    Type.Q2_K: (80, 1.5),
    Type.Q3_K: (108, None),
    Type.Q4_K: (0, 7.5),
    Type.Q5_K: (0, 15.5),
    Type.Q6_K: (208, None),
    Type.IQ4_NL: (0, None),
    Type.IQ4_XS: (0, None),
}
QUANTIZED_TYPES = [*_FACTORS, Type.MXFP4]

type Floats = NDArray[np.float32]
type Metadata = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    type: Type
    data: NDArray[Any]  # As `gguf.quantize` returns it.

    @staticmethod
    def of(values: Floats, type: Type = Type.F32) -> "Tensor":
        return Tensor(type, gguf.quantize(np.ascontiguousarray(values), type))

    def values(self) -> Floats:
        values: Floats = gguf.dequantize(self.data, self.type)
        return values


def random_matrix(
    type: Type, rows: int, cols: int, deviation: float, rng: np.random.Generator
) -> Tensor:
    """`gguf` decodes every type but encodes few, so blocks are random bytes with tamed factors."""
    if type in PLAIN_TYPES:
        return Tensor.of(rng.normal(0, deviation, (rows, cols)).astype(np.float32), type)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (rows * cols // block_size, block_bytes), dtype=np.uint8)
    tensor = Tensor(type, blocks.reshape(rows, -1))
    factors = rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))

    def set_factors(scale: float) -> None:
        if type == Type.MXFP4:
            blocks[:, :1] = 127 + np.round(np.log2(np.abs(factors) * scale))
            return
        offset, ratio = _FACTORS[type]
        fields = scale * factors * ([1] if ratio is None else [1, ratio])
        blocks[:, offset : offset + 2 * fields.shape[1]] = fields.astype(np.float16).view(np.uint8)

    set_factors(1)
    set_factors(deviation / float(tensor.values().std()))
    return tensor


def write_gguf(
    path: Path, metadata: Metadata, tensors: Mapping[str, Tensor], tensors_per_part: int = 0
) -> Path:
    """Returns the file, or the first part. A value of None leaves its key out."""
    writer = gguf.GGUFWriter(
        path, metadata["general.architecture"], split_max_tensors=tensors_per_part
    )
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first: Path = writer.format_shard_names(path)[0]
    return first


def architecture_of(config: Metadata) -> str:
    return "llama" if config["model_type"] == "mistral" else str(config["model_type"])


def metadata_of(config: Metadata) -> Metadata:
    """The sizes in a config.json, and its RoPE base."""
    if config["model_type"] == "gpt2":
        fields = {
            "block_count": config["n_layer"],
            "context_length": config["n_positions"],
            "embedding_length": config["n_embd"],
            "feed_forward_length": config.get("n_inner") or 4 * config["n_embd"],
            "attention.head_count": config["n_head"],
            "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
        }
    else:
        fields = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config.get("head_dim"),
            "attention.value_length": config.get("head_dim"),
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.dimension_count": config.get("head_dim"),
            "rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
            "vocab_size": config["vocab_size"],
        }
    architecture = architecture_of(config)
    prefixed = {f"{architecture}.{key}": value for key, value in fields.items()}
    return {"general.architecture": architecture, **prefixed}


@functools.cache
def name_map(architecture: str, num_layers: int) -> gguf.TensorNameMap:
    architectures = {text: key for key, text in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(architectures[architecture], num_layers)


def gguf_name(config: Metadata, name: str) -> str:
    names = name_map(architecture_of(config), config.get("n_layer") or config["num_hidden_layers"])
    module, suffix = name.rsplit(".", 1)
    return f"{names[module]}.{suffix}"


def is_transposed(name: str) -> bool:
    """Whether transformers stores a matrix as [inputs, outputs], which GGUF never does."""
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def stored_rows(config: Metadata, name: str, count: int) -> NDArray[np.int64]:
    """For each row in the file, the row of transformers' tensor."""
    rows = np.arange(count)
    projection = re.search(r"\.([qk])_proj\.", name)
    if projection is None or architecture_of(config) != "llama":
        return rows
    heads = config["num_attention_heads" if projection[1] == "q" else "num_key_value_heads"]
    return rows.reshape(heads, 2, -1).swapaxes(1, 2).flatten()


def vocabulary_of(folder: Path, pre_tokenizer: str) -> Metadata:
    """A model's byte-level tokenizer, end tokens and chat template."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    ids = tokenizer["model"]["vocab"]
    types = [gguf.TokenType.NORMAL.value] * len(ids)
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        types[token["id"]] = kind.value
    merges = tokenizer["model"]["merges"]
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": tokenizer_config.get("chat_template"),
    }


def convert(folder: Path, path: Path, pre_tokenizer: str) -> Path:
    """A real model, with its matrices in F16."""
    import ml_dtypes  # noqa: F401  (Teaches NumPy bfloat16.)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    tensors = {}
    for name, stored in load_file(folder / "model.safetensors").items():
        if name.endswith(".attn.bias"):  # GPT-2's causal mask.
            continue
        values = (stored.T if is_transposed(name) else stored).astype(np.float32)
        values = values[stored_rows(config, name, len(values))]
        is_matrix = values.ndim == 2 and "wpe" not in name
        tensors[gguf_name(config, name)] = Tensor.of(values, Type.F16 if is_matrix else Type.F32)
    return write_gguf(path, metadata_of(config) | vocabulary_of(folder, pre_tokenizer), tensors)
