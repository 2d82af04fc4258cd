"""Checks a folder that `baton quantize` wrote with the package whose format it is in.

The packages are too heavy to install for every test run. On a CPU:

    pip install compressed-tensors==0.21.0 fouroversix==1.0.5
    python -m tests.worker.quantize.check_with_peers compressed-tensors OUT
    python -m tests.worker.quantize.check_with_peers fouroversix OUT MODEL RULE
    pip install autoawq==0.2.9 transformers==4.51.3
    python -m tests.worker.quantize.check_with_peers autoawq OUT
"""

import math
import re
import sys
from pathlib import Path

import torch

from tests.support.dequantizers import decode, nibbles, quantized_modules, read_tensors


def check_autoawq(folder: Path) -> None:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    # Its loader of whole models needs a GPU.
    config = AwqConfig.from_pretrained(str(folder))
    assert (config.version, config.zero_point) == ("gemm", True)
    modules = quantized_modules(read_tensors(folder))
    for name, module in modules.items():
        rows, cols = decode(module).shape
        layer = WQLinear_GEMM(config.w_bit, config.q_group_size, cols, rows, False, "cpu")
        layer.load_state_dict(module)
        theirs = dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), layer.w_bit, layer.group_size
        )
        assert torch.equal(theirs.T, decode(module)), name
    print(f"autoawq loads all {len(modules)} matrices, and decodes the same weights")


def check_compressed_tensors(folder: Path) -> None:
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values()), report
    modules = quantized_modules(read_tensors(folder))
    for name, module in modules.items():
        # It decodes into bfloat16.
        theirs = model.get_submodule(name).weight.float()
        torch.testing.assert_close(theirs, decode(module), rtol=2**-7, atol=0, msg=name)
    print(f"compressed-tensors loads all {len(modules)} matrices, and decodes the same weights")


def check_fouroversix(folder: Path, source: str, rule: str) -> None:
    from fouroversix.quantize.pytorch.reference import quantize_to_fp4
    from fouroversix.utils import ScaleRule

    weights = read_tensors(Path(source))
    num_blocks = num_different = 0
    for name, module in quantized_modules(read_tensors(folder)).items():
        stack = re.sub(r"\b([qkv]|gate|up)_proj", r"([qkv]|gate|up)_proj.weight", name)
        peak = max(w.abs().max().float() for key, w in weights.items() if re.match(stack, key))
        codes, scales, _ = quantize_to_fp4(
            weights[f"{name}.weight"],
            peak,
            scale_rule=ScaleRule(rule),
            use_blackwell_scale_layout=False,
        )
        differs = (nibbles(codes) != nibbles(module["weight_packed"])).view(-1, 16).any(1)
        differs |= scales.float().flatten() != module["weight_scale"].float().flatten()
        num_blocks += len(differs)
        num_different += int(differs.sum())
        theirs = module | {"weight_packed": codes, "weight_scale": scales.view(len(codes), -1)}
        order = {"mae": 1, "abs_max": math.inf}.get(rule, 2)
        errors = (decode(each) - weights[f"{name}.weight"] for each in (module, theirs))
        losses = [error.view(-1, 16).norm(order, 1) for error in errors]
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0, msg=name)
    print(f"{num_different} of {num_blocks} blocks differ from fouroversix's, and all are ties")


if __name__ == "__main__":
    package, out, *rest = sys.argv[1:]
    globals()[f"check_{package.replace('-', '_')}"](Path(out), *rest)
