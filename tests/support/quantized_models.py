"""Quantizes a tiny model of any family, and has transformers round as the device then does."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tests.support.gguf_models import is_transposed
from tests.support.parity import ON_CPU, Run, reference_logprobs
from tests.support.quantizers import FORMATS, fp8

type Rounding = Callable[[Tensor], Tensor]

# Their scales cover 128 rows at a time, so they leave other matrices plain.
_TILED_FORMATS = ("fp8-block", "nvfp4-fouroversix")


def _is_quantized(name: str, tensor: Tensor) -> bool:
    """The layers' matrices are, but for routers and adapters."""
    in_layer = re.search(r"\.\d+\.", name) is not None
    return in_layer and tensor.dim() > 1 and not re.search(r"gate\.weight|lora_", name)


def write_quantized(plain: Path, folder: Path, format: str) -> None:
    """Writes `plain` to `folder` in one of FORMATS, and leaves in `plain` what that stands for."""
    decoded = {key: value.float() for key, value in load_file(plain / "model.safetensors").items()}
    packed = dict(decoded)
    generator = torch.Generator().manual_seed(0)
    for key, stored in decoded.items():
        weight = stored.T if is_transposed(key) else stored
        if not _is_quantized(key, weight) or (format in _TILED_FORMATS and len(weight) % 128 != 0):
            continue
        # The quantizers cannot scale a row of zeros.
        noise = 1e-5 * torch.randn(weight.shape, generator=generator)
        tensors, values = FORMATS[format].quantize((weight + noise).contiguous())
        decoded[key] = values.T.contiguous() if is_transposed(key) else values
        if is_transposed(key) and FORMATS[format].config is None:
            tensors = {"weight": tensors["weight"].T}
        del packed[key]
        prefix = key.removesuffix("weight")
        packed |= {prefix + suffix: value.contiguous() for suffix, value in tensors.items()}
    save_file(decoded, plain / "model.safetensors")
    folder.mkdir(exist_ok=True)
    save_file(packed, folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = FORMATS[format].config
    (folder / "config.json").write_text(json.dumps(config))


def round_to_int8(inputs: Tensor) -> Tensor:
    blocks = inputs.unflatten(-1, (-1, 32))
    steps = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / steps.where(steps > 0, 1)).round() * steps).flatten(-2)


def round_to_fp8(inputs: Tensor) -> Tensor:
    tokens = inputs.flatten(0, -2).float()
    return fp8(tokens)[1].view_as(inputs).to(inputs.dtype)


def input_rounding(format: str) -> Rounding | None:
    """What the device does to the inputs of a matrix in a quantized format."""
    if ON_CPU:
        return None if format.startswith("fp8") else round_to_int8
    return round_to_fp8 if format.startswith("fp8") and format != "fp8-block" else None


def in_device_type(model: PreTrainedModel) -> PreTrainedModel:
    model = copy.deepcopy(model)
    if not ON_CPU:
        for parameter in model.parameters():  # Not the buffers: RoPE's frequencies stay exact.
            parameter.data = parameter.data.bfloat16()
    return model


@contextlib.contextmanager
def rounding_inputs(model: PreTrainedModel, rounding: Rounding | None) -> Iterator[None]:
    """During the block, `rounding` comes before each of the model's quantized matrices."""
    if rounding is None:
        yield
        return
    quantized = {
        parameter.untyped_storage().data_ptr()
        for name, parameter in model.named_parameters()
        if _is_quantized(name, parameter) and "kv_b_proj" not in name
    }
    exact_linear = torch.nn.functional.linear

    # Experts are no modules, so they take no hooks.
    def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rounds = weight.untyped_storage().data_ptr() in quantized
        return exact_linear(rounding(inputs) if rounds else inputs, weight, bias)

    with mock.patch("torch.nn.functional.linear", linear), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Conv1D):
                hook = module.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0]))
                hooks.callback(hook.remove)
        yield


def rounded_logprobs(
    reference: PreTrainedModel, runs: list[Run], rounding: Rounding | None
) -> Tensor:
    """As reference_logprobs, in the device's type and with `rounding` before quantized matrices."""
    model = in_device_type(reference)
    with rounding_inputs(model, rounding):
        return reference_logprobs(model, runs)
