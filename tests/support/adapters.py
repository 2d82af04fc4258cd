"""Seeded LoRA adapters, written by PEFT."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedModel

from tests.support.tiny_models import NUM_EXPERTS


def write_adapter(
    base: PreTrainedModel, folder: Path, seed: int = 0, **config: Any
) -> PreTrainedModel:
    """Returns PEFT's model. The adapter's values are ones that bfloat16 holds."""
    transposed = base.config.model_type == "gpt2"
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(fan_in_fan_out=transposed, **config)
    )
    generator = torch.Generator().manual_seed(seed + len(folder.name))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.4 / parameter.shape[-1] ** 0.5, generator=generator)
            parameter.copy_(parameter.bfloat16())
        # No layer of a tiny mixture may write to the channels that its routers read.
        if "o_proj.lora_B" in name and hasattr(base.config, "num_experts_per_tok"):
            parameter[:NUM_EXPERTS] = 0
    model.save_pretrained(folder)
    adapted: PreTrainedModel = model.eval().base_model.model
    return adapted
