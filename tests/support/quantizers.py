"""Rounds a matrix to each quantized format and packs it as the format's producer does.

The producers themselves are too heavy to need on every host. The importers' tests check the same
layouts against files that those wrote.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

type Json = dict[str, Any]
# A module's tensors by their suffixes, and the float32 matrix that they stand for.
type Quantized = tuple[dict[str, Tensor], Tensor]

E4M3 = torch.float8_e4m3fn
E2M1_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _pack(codes: Tensor, bits: int, word: torch.dtype = torch.int32) -> Tensor:
    """Along the last dimension, low bits first."""
    if bits == 4:
        codes = codes[:, ::2] + 16 * codes[:, 1::2]
    return codes.byte().contiguous().view(word)


def _round_to_integers(
    weight: Tensor, bits: int, group_size: int, symmetric: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, scales, zero points, and the values that they stand for."""
    groups = weight.unflatten(1, (-1, group_size if group_size > 0 else weight.shape[1]))
    high, low = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    top = 2**bits - 1
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(1)


def _round_to_e2m1(weight: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Packed codes and their values. `steps` is what 1 stands for in each group."""
    steps = steps.repeat_interleave(weight.shape[1] // steps.shape[1], 1)
    levels = torch.bucketize(weight.abs() / steps, (E2M1_LEVELS[1:] + E2M1_LEVELS[:-1]) / 2)
    values = E2M1_LEVELS[levels].copysign(weight) * steps
    return _pack(levels + 8 * weight.signbit(), 4, torch.uint8), values


def _largest(weight: Tensor, rows: int, cols: int) -> Tensor:
    return weight.abs().unflatten(1, (-1, cols)).unflatten(0, (-1, rows)).amax((1, 3))


def awq(weight: Tensor) -> Quantized:
    def pack(codes: Tensor) -> Tensor:
        return _pack(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, values = _round_to_integers(weight, 4, 128, False, torch.float16)
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values


def gptq(weight: Tensor, config: Json) -> Quantized:
    bits, size, cols = config["bits"], config["group_size"], weight.shape[1]
    # Each matrix gets an order of its own, even those that share their input.
    order = weight.abs().sum(0).argsort() if config["desc_act"] else torch.arange(cols)
    places = order.argsort()
    codes, scales, zeros, values = _round_to_integers(
        weight[:, order], bits, size, config["sym"], torch.float16
    )
    tensors = {
        "qweight": _pack(codes[:, places], bits).T,
        "qzeros": _pack(zeros.T - (0 if config["checkpoint_format"] == "gptq_v2" else 1), bits),
        "scales": scales.T,
        "g_idx": (places // size).int(),
    }
    return tensors, values[:, places]


def packed_integers(weight: Tensor, bits: int, group_size: int, symmetric: bool) -> Quantized:
    codes, scales, zeros, values = _round_to_integers(
        weight, bits, group_size, symmetric, torch.bfloat16
    )
    tensors = {
        "weight_packed": _pack(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = _pack(zeros.T, bits).T
    return tensors, values


def fp8(weight: Tensor, rows: int = 1, cols: int = 0, name: str = "weight_scale") -> Quantized:
    """`rows` by `cols` weights share a scale, where 0 is all of them."""
    rows, cols = rows or weight.shape[0], cols or weight.shape[1]
    scales = _largest(weight, rows, cols) / 448
    steps = scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)
    codes = (weight / steps).to(E4M3)
    return {"weight": codes, name: scales}, codes.float() * steps


def plain_for_fp8(weight: Tensor) -> Quantized:
    return {"weight": weight.bfloat16()}, fp8(weight.bfloat16().float())[1]


def nvfp4(weight: Tensor, producer: str) -> Quantized:
    largest = weight.abs().max()[None]
    unit = largest / (6 * (256 if producer == "fouroversix" else 448))
    scales = (_largest(weight, 1, 16) / (6 * unit)).to(E4M3)
    codes, values = _round_to_e2m1(weight, scales.float() * unit)
    if producer == "modelopt":
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": unit[0]}, values
    if producer == "compressed-tensors":
        tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / unit}
        return tensors, values
    tiles = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return {
        "quantized_weight_values": codes,
        "quantized_weight_scale_factors": tiles.flatten(),
        "quantized_weight_amax": largest,
        "quantized_weight_metadata": torch.tensor([*weight.shape, *weight.shape, 1, 1]),
    }, values


def mxfp4(weight: Tensor) -> Quantized:
    exponents = (_largest(weight, 1, 32) / 6).log2().ceil()
    codes, values = _round_to_e2m1(weight, exponents.exp2())
    return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, values


def mixed_precision(weight: Tensor) -> Quantized:
    """Keys and values, the only short matrices, have FP8 beside the queries' four bits."""
    return fp8(weight) if weight.shape[0] < 256 else packed_integers(weight, 4, 128, True)


@dataclass(frozen=True)
class Format:
    quantize: Callable[[Tensor], Quantized]
    config: Json | None  # The quantization_config.
    flags: tuple[str, ...] = ()


def _gptq(bits: int, group_size: int, sym: bool, desc_act: bool, version: str) -> Format:
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config_with_names: Json = config | {"quant_method": "gptq", "checkpoint_format": version}
    return Format(partial(gptq, config=config_with_names), config_with_names)


def _group(layout: str, kind: str, bits: int, group_size: int = -1, **fields: Any) -> Json:
    strategy = "group" if group_size > 0 else "channel"
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": group_size}
    return {"targets": ["Linear"], "format": f"{layout}-quantized", "weights": weights | fields}


def _compressed_tensors(*groups: Json) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ["lm_head"],
    }


def _integers(bits: int, group_size: int, symmetric: bool) -> Format:
    return Format(
        partial(packed_integers, bits=bits, group_size=group_size, symmetric=symmetric),
        _compressed_tensors(_group("pack", "int", bits, group_size, symmetric=symmetric)),
    )


_FP8_INPUTS = {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}

FORMATS = {
    "awq": Format(awq, {"quant_method": "awq", "group_size": 128}, ("--quantization", "awq")),
    "gptq": _gptq(4, 128, sym=True, desc_act=False, version="gptq"),
    "gptq-act-order": _gptq(4, 128, sym=False, desc_act=True, version="gptq_v2"),
    "gptq-8": _gptq(8, 64, sym=True, desc_act=False, version="gptq"),
    "w4a16": _integers(4, 32, symmetric=False),
    "w8a16": _integers(8, -1, symmetric=True),
    "fp8-channel": Format(fp8, _compressed_tensors(_group("float", "float", 8) | _FP8_INPUTS)),
    "fp8-tensor": Format(partial(fp8, rows=0), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "fp8-block": Format(
        partial(fp8, rows=128, cols=128, name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8-while-loading": Format(plain_for_fp8, None, ("--quantization", "fp8")),
    "nvfp4": Format(
        partial(nvfp4, producer="compressed-tensors"),
        _compressed_tensors(_group("nvfp4-pack", "float", 4, 16, strategy="tensor_group")),
    ),
    "nvfp4-modelopt": Format(
        partial(nvfp4, producer="modelopt"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    ),
    "nvfp4-fouroversix": Format(
        partial(nvfp4, producer="fouroversix"), {"quant_method": "fouroversix"}
    ),
    "mxfp4": Format(mxfp4, _compressed_tensors(_group("mxfp4-pack", "float", 4, 32))),
    "mixed": Format(
        mixed_precision,
        _compressed_tensors(
            _group("pack", "int", 4, 128),
            _group("float", "float", 8) | {"targets": ["re:.*[kv]_proj"]},
        ),
    ),
}
