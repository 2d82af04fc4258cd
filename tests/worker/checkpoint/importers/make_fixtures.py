"""Writes the folders under fixtures/, each with its producer's own package.

A fixture is a checkpoint of one module, MODULE, quantized from seeded random numbers. Its tensor
"expected" is what the producer decodes from the other tensors, in float32. The producers are too
heavy to install for every test run, so their output is committed. To write it again, on a CPU:

    pip install autoawq==0.2.9 gptqmodel==7.7.0 compressed-tensors==0.21.0
    pip install nvidia-modelopt==0.49.0 fouroversix==1.0.5 transformers==5.17.0 ml-dtypes==0.5.4
    python make_fixtures.py awq gptq compressed-tensors modelopt fouroversix transformers ml-dtypes
    pip install compressed-tensors==0.12.2  # Later releases no longer write weight_g_idx.
    python make_fixtures.py compressed-tensors-g-idx
    pip install compressed-tensors==0.9.3  # Later releases pack zero points.
    python make_fixtures.py compressed-tensors-byte-zeros
"""

import json
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file

MODULE = "model.layers.0.mlp.down_proj"
FIXTURES = Path(__file__).parent / "fixtures"

type Tensors = dict[str, torch.Tensor]
type Json = dict[str, Any]


def save(name: str, tensors: Tensors, expected: torch.Tensor, files: dict[str, Json]) -> None:
    assert expected.dtype == torch.float32
    folder = FIXTURES / name
    folder.mkdir(parents=True, exist_ok=True)
    named = {f"{MODULE}.{key}": value for key, value in tensors.items()} | {"expected": expected}
    contents = {key: value.detach().contiguous().clone() for key, value in named.items()}
    save_file(contents, folder / "model.safetensors")
    for file_name, fields in files.items():
        (folder / file_name).write_text(json.dumps(fields) + "\n")


def in_config(quantization_config: Json) -> dict[str, Json]:
    return {"config.json": {"quantization_config": quantization_config}}


def random_linear(rows: int, cols: int, dtype: torch.dtype) -> torch.nn.Linear:
    """Rows and columns differ in size, so that every scale does."""
    linear = torch.nn.Linear(cols, rows, bias=False).requires_grad_(False)
    linear.weight.normal_(0, 0.02).mul_(torch.rand(rows, 1) + 0.2).mul_(torch.rand(cols) + 0.2)
    return linear.to(dtype)


def model_with(linear: torch.nn.Linear) -> torch.nn.Module:
    module: torch.nn.Module = linear
    for word in reversed(MODULE.split(".")):
        module = torch.nn.ModuleDict({word: module})
    return module


def write_awq() -> None:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    linear = random_linear(32, 96, torch.float16)
    settings = SimpleNamespace(w_bit=4, group_size=32, zero_point=True)
    linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight)
    packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    config = AwqConfig(q_group_size=32).to_transformers_dict()
    save("awq", packed.state_dict(), expected, in_config(config))


def write_gptq_case(name: str, cols: int = 96, side_file: bool = False, **fields: Any) -> None:
    from gptqmodel.nn_modules.qlinear import PackableQuantLinear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils import model as conversions

    config = QuantizeConfig(**{"group_size": 32, "desc_act": False} | fields)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{version('gptqmodel')}"])
    bits = config.dynamic_get(MODULE, "bits", config.bits)
    size = config.dynamic_get(MODULE, "group_size", config.group_size)
    linear = random_linear(16, cols, torch.float32)
    linear.weight[3].abs_()  # Its zero points are 0, which the older format cannot hold plainly.
    order = torch.randperm(cols) if config.desc_act else torch.arange(cols)
    g_idx = (order // (cols if size == -1 else size)).int()

    scales, zeros = [], []
    for group in g_idx.unique():
        quantizer = Quantizer(config, name=MODULE)
        quantizer.configure(perchannel=True, bits=bits, sym=config.sym)
        columns = linear.weight[:, g_idx == group]
        quantizer.find_params(columns, weight=True)
        linear.weight[:, g_idx == group] = quantizer.quantize(columns)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    packed = TorchLinear(bits, size, config.sym, config.desc_act, cols, 16)
    packed.pack_original(linear, torch.cat(scales, 1), torch.cat(zeros, 1), g_idx)

    is_v1 = config.format == "gptq"
    if is_v1:
        conversions.convert_gptq_v2_to_v1_format_module(packed, config)
    tensors = {
        key: getattr(packed, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")
    }
    if is_v1:
        conversions.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
    packed.scales = packed.scales.float()
    expected = PackableQuantLinear.dequantize_weight(packed).T

    saved = config.to_dict()
    saved["meta"] = {"quantizer": saved["meta"]["quantizer"]}  # The rest describes this machine.
    save(
        name, tensors, expected, {"quantize_config.json": saved} if side_file else in_config(saved)
    )


def write_gptq() -> None:
    write_gptq_case("gptq-4", bits=4)
    write_gptq_case("gptq-4-asymmetric", bits=4, sym=False)
    write_gptq_case("gptq-4-v2-per-row", bits=4, sym=False, format="gptq_v2", group_size=-1)
    write_gptq_case("gptq-4-act-order", 160, True, bits=4, sym=False, desc_act=True, group_size=64)
    write_gptq_case("gptq-8-act-order", bits=8, desc_act=True)
    write_gptq_case("gptq-8-v2-asymmetric", bits=8, sym=False, format="gptq_v2")
    dynamic = {r"-:.*\.up_proj": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 64}}
    write_gptq_case("gptq-8-dynamic", bits=4, sym=False, dynamic=dynamic)


def calibrate(linear: Any) -> None:
    """Sets the scales that compressed-tensors has added to a module, as llm-compressor would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = linear.quantization_scheme.weights
    weight = linear.weight.data
    rows, cols = weight.shape
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.data = (torch.randperm(cols) // args.group_size).int()
        weight = weight[:, linear.weight_g_idx.argsort()]
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    tile = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or cols,
    )
    highs, lows = (
        sign * torch.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (1, -1)
    )
    scale, zero_point = calculate_qparams(lows, highs, args, global_scale)
    linear.weight_scale.data = scale.view_as(linear.weight_scale).to(linear.weight_scale.dtype)
    linear.weight_zero_point.data = zero_point.view_as(linear.weight_zero_point)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).data.fill_(0.5)


def compress(linear: Any, preset: str, **changes: Any) -> tuple[Tensors, Json, Any]:
    from compressed_tensors import ModelCompressor, quantization

    fields = quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    fields["weights"] |= changes
    scheme = quantization.QuantizationScheme(**fields)
    model = model_with(linear)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    calibrate(linear)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text("{}")
        compressor.update_config(folder)
        return linear.state_dict(), json.loads(path.read_text()), linear.quantization_scheme


def write_compressed_tensors() -> None:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    cases: dict[str, tuple[torch.dtype, int, str, Json]] = {
        "w4a16": (bf16, 96, "W4A16", {"group_size": 32, "actorder": "weight"}),
        "w4a16-asymmetric": (f16, 96, "W4A16_ASYM", {"group_size": 32}),
        "w4a16-channel": (f32, 48, "W4A16", {"strategy": "channel", "group_size": None}),
        "w8a16-channel": (bf16, 48, "W8A16", {"strategy": "channel", "group_size": None}),
        "w8a16-asymmetric": (bf16, 96, "W8A16", {"group_size": 32, "symmetric": False}),
        "fp8-tensor": (bf16, 48, "FP8", {}),
        "fp8-channel": (bf16, 48, "FP8_DYNAMIC", {}),
        "fp8-block": (bf16, 80, "FP8_BLOCK", {"block_structure": [8, 32]}),
        "nvfp4": (bf16, 48, "NVFP4", {}),
        "mxfp4": (bf16, 96, "MXFP4A16", {}),
    }
    for name, (dtype, cols, preset, changes) in cases.items():
        tensors, config, scheme = compress(random_linear(18, cols, dtype), preset, **changes)
        scale = tensors["weight_scale"]
        scale = (decompress_mx_scale(scale) if name == "mxfp4" else scale).float()
        if name.endswith("fp4"):  # Its decompress would round to bfloat16.
            levels = unpack_fp4_from_uint8(tensors["weight_packed"], 18, cols, f32)
            global_scale = tensors.get("weight_global_scale")
            expected = dequantize(levels, scale, None, scheme.weights, f32, global_scale)
        else:
            compressor = BaseCompressor.get_value_from_registry(
                config["quantization_config"]["format"]
            )
            expected = compressor.decompress(tensors | {"weight_scale": scale}, scheme)["weight"]
        save(f"compressed-tensors-{name}", tensors, expected, {"config.json": config})


def write_compressed_tensors_g_idx() -> None:
    from compressed_tensors import PackedQuantizationCompressor

    linear = random_linear(18, 128, torch.bfloat16)
    tensors, config, scheme = compress(linear, "W4A16", group_size=64, actorder="group")
    wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
    expected = PackedQuantizationCompressor().decompress_weight(wide, scheme.weights)
    save("compressed-tensors-w4a16-act-order", tensors, expected, {"config.json": config})


def write_compressed_tensors_byte_zeros() -> None:
    from compressed_tensors import PackedQuantizationCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    for bits in (4, 8):
        args = quantization.QuantizationArgs(num_bits=bits, group_size=32, symmetric=False)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
        config = quantization.QuantizationConfig(
            config_groups={"group_0": scheme}, format="pack-quantized"
        )
        weight = random_linear(18, 96, torch.float16).weight
        weight[3].abs_()  # The lowest zero point, and then the highest.
        weight[4].abs_().neg_()
        scale, zero_point = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), args)
        state = {"m.weight": weight, "m.weight_scale": scale, "m.weight_zero_point": zero_point}
        compressor = PackedQuantizationCompressor()
        packed = compressor.compress(state, {"m": args})
        tensors = {key.removeprefix("m."): value for key, value in packed.items()}
        expected = compressor.decompress_weight(tensors | {"weight_scale": scale.float()}, args)
        files = in_config(config.model_dump(mode="json"))
        save(f"compressed-tensors-w{bits}a16-byte-zeros", tensors, expected, files)


def export_with_modelopt(recipe: str) -> tuple[Tensors, Json, Json]:
    from modelopt.torch import export, quantization
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": 8}
    config = LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    model = LlamaForCausalLM(config).bfloat16()
    tokens = torch.arange(8)[None]
    quantization.quantize(model, getattr(quantization, recipe), lambda module: module(tokens))
    with tempfile.TemporaryDirectory() as folder:
        export.export_hf_checkpoint(model, export_dir=folder)
        tensors = {
            name.removeprefix(f"{MODULE}."): tensor.clone()
            for name, tensor in load_file(Path(folder, "model.safetensors")).items()
            if name.startswith(MODULE)
        }
        main, side = (
            Path(folder, name).read_text() for name in ("config.json", "hf_quant_config.json")
        )
    return tensors, json.loads(main)["quantization_config"], json.loads(side)


def write_modelopt() -> None:
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors, config, _ = export_with_modelopt("NVFP4_DEFAULT_CFG")
    expected = NVFP4QTensor(torch.Size([16, 48]), torch.float32, tensors["weight"]).dequantize(
        scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )
    save("modelopt-nvfp4", tensors, expected, in_config(config))

    for name, recipe in {"tensor": "FP8_DEFAULT", "channel": "FP8_PER_CHANNEL_PER_TOKEN"}.items():
        tensors, _, side = export_with_modelopt(f"{recipe}_CFG")
        scale = tensors["weight_scale"].reshape(-1, 1)
        expected = from_quantized_weight(tensors["weight"], scale, "fp8", torch.float32)
        save(f"modelopt-fp8-{name}", tensors, expected, {"hf_quant_config.json": side})


def write_fouroversix() -> None:
    from fouroversix import ModelQuantizationConfig, dequantize
    from fouroversix.model.modules import FourOverSixLinear
    from transformers import FourOverSixConfig

    cases: dict[str, tuple[int, int, Json]] = {
        "mse": (130, 80, {}),  # More than one tile of scales each way.
        "static-6": (8, 32, {"weight_scale_rule": "static_6"}),
        "static-4": (8, 32, {"module_config_overrides": {MODULE: {"scale_rule": "static_4"}}}),
        "mxfp4": (8, 64, {"dtype": "mxfp4", "scale_rule": "static_6"}),
    }
    for name, (rows, cols, fields) in cases.items():
        config = FourOverSixConfig(**fields).to_dict()
        linear = random_linear(rows, cols, torch.bfloat16)
        module = FourOverSixLinear(
            linear, ModelQuantizationConfig(**fields).get_module_config(MODULE)
        )
        tensors = module.get_quantized_parameters("weight", linear.weight.data)
        for key, tensor in tensors.items():
            module.register_buffer(key, tensor)
        quantized = module.quantized_weight()
        expected = dequantize(quantized, torch.float32, intermediate_dtype=torch.float32)
        save(f"fouroversix-{name}", tensors, expected, in_config(config))


def write_transformers() -> None:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, scale_format in {"fp8-block": "float", "fp8-block-ue8m0": "ue8m0"}.items():
        config = FineGrainedFP8Config(weight_block_size=(8, 32), scale_fmt=scale_format)
        quantizer = SimpleNamespace(quantization_config=config)
        weight = random_linear(16, 96, torch.bfloat16).weight
        tensors = Fp8Quantize(quantizer).convert({"weight": weight})
        expected = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        save(f"transformers-{name}", tensors, expected, in_config(config.to_dict()))


def write_ml_dtypes() -> None:
    """Every code of the small float types, and what --quantization fp8 should make of a matrix."""
    import ml_dtypes

    def decode(codes: torch.Tensor, dtype: Any) -> torch.Tensor:
        return torch.from_numpy(codes.numpy().view(dtype).astype("float32"))

    codes = torch.arange(256).byte().view(16, 16)
    codes[codes % 128 == 127] = 0
    tensors = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": torch.tensor(1.0)}
    expected = decode(codes, ml_dtypes.float8_e4m3fn)
    save("ml-dtypes-e4m3", tensors, expected, in_config({"quant_method": "fp8"}))

    codes = torch.arange(32).byte().repeat(9, 1) % 16
    exponents = torch.tensor([0, 1, 2, 100, 126, 127, 128, 200, 252]).byte()[:, None]
    tensors = {"weight_packed": codes[:, ::2] + 16 * codes[:, 1::2], "weight_scale": exponents}
    expected = decode(codes, ml_dtypes.float4_e2m1fn) * decode(exponents, ml_dtypes.float8_e8m0fnu)
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}
    config = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    save("ml-dtypes-mxfp4", tensors, expected, in_config(config | {"config_groups": {"0": group}}))

    for name in ("float32", "float16", "bfloat16"):
        weight = random_linear(8, 48, getattr(torch, name)).weight
        weight[:, ::5] *= 2e-4  # Subnormal, both as float16 and as codes.
        scales = weight.float().abs().amax(1, keepdim=True) / 448
        rounded = (weight.float() / scales).numpy().astype(ml_dtypes.float8_e4m3fn)
        expected = torch.from_numpy(rounded.astype("float32")) * scales
        save(f"plain-{name}", {"weight": weight}, expected, {})


PRODUCERS: dict[str, Callable[[], None]] = {
    "awq": write_awq,
    "gptq": write_gptq,
    "compressed-tensors": write_compressed_tensors,
    "compressed-tensors-g-idx": write_compressed_tensors_g_idx,
    "compressed-tensors-byte-zeros": write_compressed_tensors_byte_zeros,
    "modelopt": write_modelopt,
    "fouroversix": write_fouroversix,
    "transformers": write_transformers,
    "ml-dtypes": write_ml_dtypes,
}

if __name__ == "__main__":
    for producer in sys.argv[1:]:
        torch.manual_seed(0)
        PRODUCERS[producer]()
