"""Tiny seeded checkpoints of every model family, written by transformers.

Each covers several options at once, and their sizes suit every back end. Their weights are far
larger than a fresh model's, so that a slip in attention, RoPE, a bias or a gain moves the logits.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 512
# Not a multiple of the KV block size, so that windows start inside a block.
WINDOW = 21
NUM_EXPERTS = 8

type Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class TinyModel:
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32
    # Whether config.json is `config` as it stands, which leaves every other field to its default.
    # Otherwise transformers writes it, in the new layout and with every field.
    verbatim_config: bool = False
    sharded: bool = False
    # Whether tensors are saved as transformers 5 holds them, and not as the family was published.
    new_tensor_layout: bool = False
    edit_tensors: Callable[[Tensors], Tensors] | None = None


def _llama_like(model_type: str, **fields: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    } | fields


def _gpt2(**fields: Any) -> dict[str, Any]:
    sizes = {"n_embd": 128, "n_head": 2, "n_layer": 3, "n_positions": 256}
    return {"model_type": "gpt2", "vocab_size": VOCAB_SIZE} | sizes | fields


def _mixture(model_type: str, **fields: Any) -> dict[str, Any]:
    return _llama_like(model_type, num_experts_per_tok=3, moe_intermediate_size=128) | fields


def _deepseek(model_type: str, **fields: Any) -> dict[str, Any]:
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "n_routed_experts": NUM_EXPERTS}
    return _mixture(model_type, **sizes) | fields


def _gemma(model_type: str, **fields: Any) -> dict[str, Any]:
    return _llama_like(model_type, head_dim=64, sliding_window=WINDOW) | fields


def _ungrouped(model_type: str, **fields: Any) -> dict[str, Any]:
    config = _llama_like(model_type, **fields)
    del config["num_key_value_heads"]
    return config


def _long_rope(num_pairs: int) -> dict[str, Any]:
    return {
        "short_factor": [1 + pair / 40 for pair in range(num_pairs)],
        "long_factor": [1.5 + pair / 4 for pair in range(num_pairs)],
    }


def _add_equal_head(tensors: Tensors) -> Tensors:
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def _add_different_head(tensors: Tensors) -> Tensors:
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].roll(1, 0)}


def _keep_only_head(tensors: Tensors) -> Tensors:
    return {name.replace("model.embed_tokens", "lm_head"): data for name, data in tensors.items()}


def _as_first_gpt2_release(tensors: Tensors) -> Tensors:
    """No prefix, and a causal mask that nothing reads."""
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool).tril()
    bare = {name.removeprefix("transformer."): data for name, data in tensors.items()}
    return bare | {"h.0.attn.bias": mask}


TINY_MODELS = {
    "llama-defaults": TinyModel(
        _llama_like("llama", num_key_value_heads=None), verbatim_config=True
    ),
    "llama-biases-sharded": TinyModel(
        _llama_like(
            "llama",
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=128,
            attention_bias=True,
            mlp_bias=True,
            rms_norm_eps=0.01,
            rope_theta=500.0,
        ),
        dtype=torch.bfloat16,
        sharded=True,
    ),
    # The prompts run past max_position_embeddings, into the context that scaling adds.
    "llama-linear-old-layout": TinyModel(
        _llama_like(
            "llama",
            max_position_embeddings=64,
            rope_theta=2000,
            rope_scaling={"type": "linear", "factor": 4},
            tie_word_embeddings=True,
        ),
        dtype=torch.float16,
        verbatim_config=True,
        edit_tensors=_add_equal_head,
    ),
    "llama-llama3-old-layout": TinyModel(
        _llama_like(
            "llama",
            rope_theta=500000.0,
            rope_scaling={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            tie_word_embeddings=True,
        ),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "llama-llama3": TinyModel(
        _llama_like(
            "llama",
            hidden_act="gelu",
            rope_parameters={
                "rope_type": "llama3",
                "rope_theta": 3000.0,
                "factor": 4.0,
                "low_freq_factor": 0.5,
                "high_freq_factor": 3.0,
                "original_max_position_embeddings": 64,
            },
            tie_word_embeddings=True,
        ),
        edit_tensors=_add_different_head,
    ),
    "mistral-window-linear": TinyModel(
        _llama_like(
            "mistral",
            hidden_size=192,
            num_attention_heads=3,
            sliding_window=WINDOW,
            rope_parameters={"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
        ),
        dtype=torch.float16,
    ),
    "qwen2-window-on-last-layers": TinyModel(
        _llama_like(
            "qwen2",
            num_hidden_layers=3,
            use_sliding_window=True,
            sliding_window=WINDOW,
            max_window_layers=1,
        ),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "qwen2-window-off-yarn-old-layout": TinyModel(
        _llama_like(
            "qwen2",
            hidden_size=448,
            num_attention_heads=7,
            use_sliding_window=False,
            sliding_window=WINDOW,
            max_window_layers=0,
            max_position_embeddings=64,
            rope_theta=1000000.0,
            rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        ),
        verbatim_config=True,
    ),
    "qwen2-window-on-no-layer-yarn-mscale": TinyModel(
        _llama_like(
            "qwen2",
            use_sliding_window=True,
            sliding_window=WINDOW,
            max_window_layers=2,
            rope_scaling={"rope_type": "yarn", "factor": 8.0, "mscale": 0.5, "mscale_all_dim": 1.5},
            tie_word_embeddings=True,
        ),
        verbatim_config=True,
        edit_tensors=_keep_only_head,
    ),
    "qwen3-defaults": TinyModel(
        _llama_like(
            "qwen3", num_attention_heads=4, max_position_embeddings=4096, tie_word_embeddings=True
        ),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "qwen3-layer-types-yarn-options": TinyModel(
        _llama_like(
            "qwen3",
            head_dim=64,
            attention_bias=True,
            rms_norm_eps=0.05,
            use_sliding_window=True,
            sliding_window=WINDOW,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 5000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "attention_factor": 1.3,
                "beta_fast": 6.0,
                "beta_slow": 0.5,
                "truncate": False,
            },
        )
    ),
    "gpt2": TinyModel(_gpt2(scale_attn_by_inverse_layer_idx=True, layer_norm_epsilon=0.01)),
    "gpt2-no-prefix": TinyModel(_gpt2(), verbatim_config=True, edit_tensors=_as_first_gpt2_release),
    "gpt2-untied-unscaled": TinyModel(
        _gpt2(
            n_inner=192,
            activation_function="relu",
            scale_attn_weights=False,
            reorder_and_upcast_attn=True,
            tie_word_embeddings=False,
        ),
        dtype=torch.float16,
    ),
    "qwen3-moe": TinyModel(
        _mixture("qwen3_moe", num_experts=NUM_EXPERTS, norm_topk_prob=True),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "qwen2-moe-dense-layer-window-stacked": TinyModel(
        _mixture(
            "qwen2_moe",
            num_experts=NUM_EXPERTS,
            shared_expert_intermediate_size=256,
            num_hidden_layers=3,
            mlp_only_layers=[1],
            use_sliding_window=True,
            sliding_window=WINDOW,
        ),
        new_tensor_layout=True,
    ),
    "mixtral": TinyModel(_llama_like("mixtral"), dtype=torch.float16, verbatim_config=True),
    "deepseek-v2-groups-yarn": TinyModel(
        _deepseek(
            "deepseek_v2",
            q_lora_rank=None,
            first_k_dense_replace=1,
            topk_method="group_limited_greedy",
            n_group=4,
            topk_group=2,
            routed_scaling_factor=1.5,
            rms_norm_eps=0.01,
            rope_scaling={
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "mscale": 0.707,
                "mscale_all_dim": 0.707,
            },
        ),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "deepseek-v3": TinyModel(
        _deepseek("deepseek_v3", q_lora_rank=128, first_k_dense_replace=0, n_group=4, topk_group=2)
    ),
    # The caps are low enough to bite.
    "gemma2": TinyModel(
        _gemma(
            "gemma2",
            query_pre_attn_scalar=40,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=9.0,
        ),
        dtype=torch.bfloat16,
        verbatim_config=True,
    ),
    "gemma3-old-layout": TinyModel(
        _gemma(
            "gemma3_text",
            num_hidden_layers=3,
            query_pre_attn_scalar=64,
            sliding_window_pattern=2,
            rope_local_base_freq=300.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
        verbatim_config=True,
    ),
    "gemma3-multimodal": TinyModel(
        {
            "model_type": "gemma3",
            "text_config": _gemma(
                "gemma3_text", head_dim=128, layer_types=["full_attention", "sliding_attention"]
            ),
            "vision_config": {
                "hidden_size": 12,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "image_size": 32,
            },
            "mm_tokens_per_image": 4,
        }
    ),
    "phi3-short-factors-window": TinyModel(
        _llama_like(
            "phi3",
            pad_token_id=0,
            sliding_window=WINDOW,
            max_position_embeddings=2048,
            original_max_position_embeddings=256,
            rope_scaling={"type": "longrope"} | _long_rope(32),
        ),
        verbatim_config=True,
    ),
    # Every sequence outgrows the short context, so transformers takes the long factors too.
    "phi3-long-factors-partial": TinyModel(
        _llama_like(
            "phi3",
            pad_token_id=0,
            original_max_position_embeddings=8,
            rope_parameters={"rope_type": "longrope", "partial_rotary_factor": 0.75}
            | _long_rope(24),
        ),
        dtype=torch.bfloat16,
    ),
    "gpt-neox": TinyModel(
        _ungrouped("gpt_neox", rotary_pct=0.5, rotary_emb_base=700),
        dtype=torch.float16,
        verbatim_config=True,
    ),
    "gpt-neox-sequential": TinyModel(
        _ungrouped("gpt_neox", use_parallel_residual=False, attention_bias=False),
        new_tensor_layout=True,
    ),
    "opt": TinyModel(_ungrouped("opt", ffn_dim=256), dtype=torch.float16, verbatim_config=True),
}


def randomize(model: torch.nn.Module, seed: int) -> None:
    """Layers keep their input's scale, and logits get a standard deviation of about 3."""
    generator = torch.Generator().manual_seed(seed)
    config = model.config.get_text_config()
    is_gemma = config.model_type.startswith("gemma")
    tables = ("embed_tokens", "embed_in", "wte", "wpe", "lm_head")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith(".bias"):
            mean, deviation = 0, 0.3
        elif parameter.dim() == 1:
            mean, deviation = 0 if is_gemma else 1, 0.3
        elif name.removesuffix(".weight").endswith(tables):
            mean, deviation = 0, 3 / config.hidden_size**0.5
        else:
            num_inputs = parameter.shape[0 if config.model_type == "gpt2" else -1]
            mean, deviation = 0, 1 / num_inputs**0.5
        parameter.normal_(mean, deviation, generator=generator)
        # Unscaled scores would otherwise make attention a hard choice, which rounding can flip.
        if "c_attn" in name and not config.scale_attn_weights:
            parameter[..., : config.hidden_size] /= 6
        # Its scaled and tied table would otherwise make each token predict itself.
        if is_gemma and name.endswith("model.norm.weight"):
            parameter[::2] -= 2
    if hasattr(config, "num_experts_per_tok"):
        _give_routes_margins(model, generator)


def _give_routes_margins(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Keeps rounding from changing which experts a token takes.

    Each token's first channels hold evenly spaced levels, in an order of its own. No layer writes
    to them, and each router reads only those, in an order of its own.
    """
    tensors = model.state_dict()
    levels = torch.linspace(-1, 1, NUM_EXPERTS)
    # A bias could cross a graded score, so here there are two scores, and the bias breaks ties.
    if any(name.endswith("correction_bias") for name in tensors):
        levels = levels.sign()

    def order() -> torch.Tensor:
        return torch.randperm(NUM_EXPERTS, generator=generator)

    for name, tensor in tensors.items():
        if "embed_tokens" in name:
            tensor[:, :NUM_EXPERTS] = torch.stack([levels[order()] for _ in tensor])
        elif "o_proj" in name or "down_proj" in name:
            tensor[..., :NUM_EXPERTS, :] = 0
        elif "post_attention_layernorm" in name:
            tensor[:NUM_EXPERTS] = 1
        elif name.endswith(".gate.weight"):
            tensor.copy_(2 * torch.eye(*tensor.shape)[order()])
        elif name.endswith("correction_bias"):
            tensor.copy_(2.0 ** (order() - 10))  # No two pairs have the same sum.


def random_tokens(count: int) -> list[int]:
    generator = torch.Generator().manual_seed(0)
    return [int(token) for token in torch.randint(VOCAB_SIZE, (count,), generator=generator)]


def write_tiny_model(name: str, folder: Path, **fields: Any) -> Path:
    """Writes TINY_MODELS[name], with further `fields` in its config, into `folder`.

    It has no tokenizer, so prompts are token ids.
    """
    tiny = TINY_MODELS[name]
    # transformers edits the nested parts of a config in place, so it gets a copy.
    config_text = json.dumps(tiny.config | fields)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config_text)))
    randomize(model, zlib.crc32(name.encode()))
    model.to(tiny.dtype).save_pretrained(
        folder,
        max_shard_size="400KB" if tiny.sharded else "1GB",
        save_original_format=not tiny.new_tensor_layout,
    )
    assert (folder / "model.safetensors.index.json").exists() == tiny.sharded

    if tiny.verbatim_config:
        (folder / "config.json").write_text(config_text)
    if tiny.edit_tensors:
        path = folder / "model.safetensors"
        tensors = {key: data.clone() for key, data in load_file(path).items()}
        save_file(tiny.edit_tensors(tensors), path, metadata={"format": "pt"})
    return folder
