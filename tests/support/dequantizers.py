"""Decodes the checkpoints that `baton quantize` writes, from the formats' descriptions alone."""

import functools
import itertools
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tests.support.quantizers import E2M1_LEVELS

type Tensors = dict[str, Tensor]

# Where the last 29 of E8P's rows of magnitudes have 3/2, and not 1/2.
E8P_MASKS = "8F4F2F1FECEAE6E9E5E3DCDAD6D9D5D3BCBAB6B9B5737C7A76797537CE"


def read_tensors(folder: Path) -> Tensors:
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def nibbles(packed: Tensor) -> Tensor:
    """Along the last dimension, low bits first."""
    octets = packed.contiguous().view(torch.uint8).long()
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _awq(module: Tensors) -> Tensor:
    def unpack(words: Tensor) -> Tensor:
        return nibbles(words).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1)

    zeros, scales = unpack(module["qzeros"]), module["scales"].float()
    codes = unpack(module["qweight"]).unflatten(0, (len(scales), -1))
    return ((codes - zeros[:, None]) * scales[:, None]).flatten(0, 1).T


def _fp4(module: Tensors) -> Tensor:
    scales = module["weight_scale"].float()
    if "weight_global_scale" in module:
        scales = scales / module["weight_global_scale"]
    else:
        scales = (scales - 127).exp2()
    values = torch.cat([E2M1_LEVELS, -E2M1_LEVELS])[nibbles(module["weight_packed"])]
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


@functools.cache
def e8p_codebook() -> Tensor:
    rows = torch.tensor(list(itertools.product((0.5, 1.5, 2.5), repeat=8)))
    masks = torch.tensor(list(bytes.fromhex(E8P_MASKS)))
    outer = (masks[:, None] >> torch.arange(7, -1, -1) & 1) + 0.5
    rows = torch.cat([rows[rows.square().sum(1) <= 10], outer])
    rows[:, 7] *= 1 - 2 * (rows.sum(1) % 2)
    low = torch.arange(256)[:, None]
    parity = (low >> torch.arange(8) & 1).sum(1, keepdim=True) % 2
    signs = 1 - 2 * ((low ^ parity) >> torch.tensor([7, 5, 6, 4, 3, 1, 2, 0]) & 1)
    return (rows[:, None] * signs + 0.25 - parity / 2).flatten(0, 1)


def _rotation(size: int, odd_mix: Tensor | None) -> Tensor:
    matrix = torch.ones(1, 1) if odd_mix is None else odd_mix.float()
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1, 1], [1, -1]]) / 2**0.5)
    return matrix


def _e8p(module: Tensors) -> Tensor:
    codes = e8p_codebook()[module["Qidxs"].long() & 0xFFFF].flatten(1)
    inner = codes * module["Wscale"].float().reshape(-1, 1)
    rows, cols = inner.shape
    matrix = _rotation(rows, module.get("had_right")) @ inner
    matrix = matrix @ _rotation(cols, module.get("had_left")).T
    return matrix * module.get("SV", torch.ones(1))[:, None] * module.get("SU", 1)


def _fp8(module: Tensors) -> Tensor:
    return module["weight"].float() * module["weight_scale"]


_DECODERS = {"qweight": _awq, "Qidxs": _e8p, "weight_packed": _fp4, "weight_scale": _fp8}


def quantized_modules(tensors: Tensors) -> dict[str, Tensors]:
    """Each one's tensors by their suffixes, without its bias."""
    modules: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix != "bias":
            modules.setdefault(module, {})[suffix] = tensor
    return {name: module for name, module in modules.items() if module.keys() & _DECODERS.keys()}


def decode(module: Tensors) -> Tensor:
    """[outputs, inputs], in float32."""
    return next(decoder for suffix, decoder in _DECODERS.items() if suffix in module)(module)


def dequantize(tensors: Tensors) -> Tensors:
    """The tensors of the plain model that a quantized one stands for."""
    plain = dict(tensors)
    for name, module in quantized_modules(tensors).items():
        for suffix in module:
            del plain[f"{name}.{suffix}"]
        plain[f"{name}.weight"] = decode(module)
    return plain
