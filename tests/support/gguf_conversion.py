"""Converts a model that transformers holds, as llama.cpp's converter would convert its files."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import PreTrainedModel

from tests.support.gguf_models import Metadata, Tensor, name_map, write_gguf

ARCHITECTURES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt_neox": "gptneox",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}
# Keys that hold a field of the config as it is, if it has that field.
_FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "use_parallel_residual": "use_parallel_residual",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
}


def _head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _rope_keys(config: Any) -> Metadata:
    both = config.rope_parameters
    rope = both.get("full_attention", both)
    keys = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(_head_dim(config) * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }
    if "sliding_attention" in both:
        keys["rope.freq_base_swa"] = both["sliding_attention"]["rope_theta"]
    if rope["rope_type"] == "longrope":
        stretch = math.log(config.max_position_embeddings, config.original_max_position_embeddings)
        keys["rope.scaling.attn_factor"] = math.sqrt(stretch)
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    return keys


def _latent_keys(config: Any, split: bool) -> Metadata:
    is_v3 = config.model_type == "deepseek_v3"
    keys = {"expert_gating_func": 2, "expert_weights_norm": config.norm_topk_prob} if is_v3 else {}
    if not split:
        return keys | {
            "attention.key_length": config.qk_head_dim,
            "attention.value_length": config.v_head_dim,
        }
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _metadata(config: Any, split_latent: bool) -> Metadata:
    keys = {key: getattr(config, field, None) for key, field in _FIELDS.items()}
    keys |= _rope_keys(config)
    for field in ("num_experts", "n_routed_experts"):
        keys["expert_count"] = getattr(config, field, keys.get("expert_count"))
    if hasattr(config, "kv_lora_rank"):
        keys |= _latent_keys(config, split_latent)
    if config.model_type == "gemma2":
        keys["attention.scale"] = config.query_pre_attn_scalar**-0.5
    elif config.model_type == "gemma3_text":
        keys["attention.sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    elif layer_types := getattr(config, "layer_types", None):
        keys["attention.sliding_window_pattern"] = ["sliding" in kind for kind in layer_types]
    architecture = ARCHITECTURES[config.model_type]
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    end = {"tokenizer.ggml.eos_token_id": config.eos_token_id}
    return {"general.architecture": architecture} | end | prefixed


def _views(config: Any, name: str, tensor: torch.Tensor, split: bool) -> dict[str, torch.Tensor]:
    """What becomes of one tensor. Each view has the file's order, and shares its memory."""
    heads, columns = config.num_attention_heads, tensor.shape[1:]
    if name.endswith("experts.gate_up_proj"):
        gate, up = tensor.chunk(2, 1)
        prefix = name.removesuffix("gate_up_proj")
        return {f"{prefix}gate_proj.weight": gate, f"{prefix}up_proj.weight": up}
    if name.endswith("experts.down_proj"):
        return {f"{name}.weight": tensor}
    if name.endswith("correction_bias"):
        return {name.replace("_bias", ".bias"): tensor}
    if "shared_expert_gate" in name:
        return {name: tensor[0]}
    if "kv_b_proj" in name and split:
        sizes = [config.qk_nope_head_dim, config.v_head_dim]
        keys, values = tensor.view(heads, -1, *columns).split(sizes, 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if "query_key_value" in name:
        return {name: tensor.view(heads, 3, -1, *columns).transpose(0, 1)}
    if ARCHITECTURES[config.model_type] == "llama" and ("q_proj" in name or "k_proj" in name):
        half = _head_dim(config) // 2
        return {name: tensor.view(-1, 2, half, *columns).transpose(1, 2)}
    return {name: tensor}


def convert_model(model: PreTrainedModel, path: Path, type: Type, split_latent: bool) -> Path:
    """Gives the layers' matrices this `type`, and then rounds those of `model` likewise.

    Newer files of DeepSeek's have a `split_latent`.
    """
    config = model.config
    # The second has the names of a dense layer among experts.
    maps = [
        name_map(each, config.num_hidden_layers)
        for each in (ARCHITECTURES[config.model_type], "llama")
    ]
    tensors = {}
    for name, whole in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for part_name, view in _views(config, name, whole, split_latent).items():
            is_reordered = part_name == name and view.dim() > whole.dim()
            values = (view.reshape(whole.shape) if is_reordered else view).numpy()
            if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
                tensor = Tensor.of(values + np.float32(1))
            else:
                is_matrix = ".layers." in name and values.ndim > 1 and ".gate." not in name
                tensor = Tensor.of(values.copy(), type if is_matrix else Type.F32)
                view.copy_(torch.tensor(tensor.values()).view(view.shape))
            own, other = (names.get_name(part_name, (".weight", ".bias")) for names in maps)
            tensors[own or other] = tensor
    for kind in ("short", "long"):
        if factors := config.rope_parameters.get(f"{kind}_factor"):
            key = getattr(gguf.MODEL_TENSOR, f"ROPE_FACTORS_{kind.upper()}")
            tensors[f"{gguf.TENSOR_NAMES[key]}.weight"] = Tensor.of(np.array(factors, np.float32))
    return write_gguf(path, _metadata(config, split_latent), tensors)
