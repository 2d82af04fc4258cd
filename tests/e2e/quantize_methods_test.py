"""What each method of `baton quantize` writes, decoded by PyTorch and run by transformers."""

import copy
import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import quantizers
from tests.support.commands import error_of
from tests.support.dequantizers import decode, dequantize, quantized_modules, read_tensors
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    compare,
    complete,
    reference_logprobs,
)
from tests.support.quantize import DEVICE_FLAGS, SAMPLE_TOKENS, perplexity, quantize, write_text
from tests.support.server import serve
from tests.support.tiny_models import (
    TINY_MODELS,
    VOCAB_SIZE,
    random_tokens,
    randomize,
    write_tiny_model,
)

# One width is a power of two, and one is not.
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
NUM_SAMPLES = 16
# What each of NVFP4's rules makes least.
NORMS = {"mse": 2, "mae": 1, "abs_max": math.inf}
SMALL_SERVER = ("--max-num-seqs", 2, "--max-num-batched-tokens", 256, "--kv-cache-tokens", 512)


@pytest.fixture(scope="module")
def plain():
    """In float32, with values that bfloat16 holds."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG))
    randomize(model, seed=0)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model.eval()


@pytest.fixture(scope="module")
def source(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    copy.deepcopy(plain).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fine_source(plain, tmp_path_factory):
    """In float32, since many scales of bfloat16 weights lie half way between two FP8 numbers."""
    model = copy.deepcopy(plain)
    randomize(model, seed=1)
    folder = tmp_path_factory.mktemp("fine")
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text", NUM_SAMPLES)


def calibration(text: Path) -> tuple:
    return ("--text", text, "--ctx-size", SAMPLE_TOKENS, "--num-samples", NUM_SAMPLES)


def samples(text: Path) -> torch.Tensor:
    return torch.tensor(list(text.read_bytes())).view(-1, SAMPLE_TOKENS)


def as_plain(plain, folder: Path):
    model = copy.deepcopy(plain)
    model.load_state_dict(dequantize(read_tensors(folder)))
    return model


def scored_logprobs(model, text: Path) -> torch.Tensor:
    return model(samples(text)).logits[:, SAMPLE_TOKENS // 2 : -1].float().log_softmax(-1)


def loss_of(logprobs: torch.Tensor, text: Path) -> float:
    targets = samples(text)[:, SAMPLE_TOKENS // 2 + 1 :, None]
    return -logprobs.gather(-1, targets).mean().item()


def divergences(reference: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
    return (reference.exp() * (reference - logprobs)).sum(-1).flatten()


def root_mean(errors: list[tuple[torch.Tensor, torch.Tensor, int]]) -> float:
    """Of (error, what it is an error of, number of weights)."""
    total = sum(size * error.square().sum() / whole.square().sum() for error, whole, size in errors)
    return math.sqrt(total / sum(size for *_, size in errors))


def four_over_six(weight: torch.Tensor, peak: float, rule: str) -> torch.Tensor:
    blocks = weight.double().unflatten(1, (-1, 16))
    unit = peak / {"static_6": 6 * 448, "static_4": 4 * 448}.get(rule, 6 * 256)
    levels = quantizers.E2M1_LEVELS.double()

    def with_peak_at(level: int) -> torch.Tensor:
        scales = (blocks.abs().amax(2, keepdim=True) / level / unit).to(quantizers.E4M3)
        steps = scales.double() * unit
        nearest = ((blocks.abs() / steps)[..., None] - levels).abs().argmin(-1)
        return levels[nearest].copysign(blocks) * steps

    if rule.startswith("static"):
        return with_peak_at(int(rule[-1])).flatten(1)
    four, six = with_peak_at(4), with_peak_at(6)
    losses = [(values - blocks).norm(NORMS[rule], 2, keepdim=True) for values in (four, six)]
    return torch.where(losses[0] < losses[1], four, six).flatten(1)


def fp8_with_short_scales(weight: torch.Tensor) -> torch.Tensor:
    steps = (weight.abs().amax(1, keepdim=True) / 448).bfloat16().float()
    return (weight / steps).clamp(-448, 448).to(quantizers.E4M3).float() * steps


def expected_values(method: str, rule: str, name: str, weights: dict) -> torch.Tensor:
    weight = weights[f"{name}.weight"].float()
    if method == "fp8":
        return fp8_with_short_scales(weight)
    if method != "nvfp4":
        return {"rtn": quantizers.awq, "mxfp4": quantizers.mxfp4}[method](weight)[1]
    # Engines stack these, and then need one global scale.
    stack = re.sub(r"\b([qkv]|gate|up)_proj", r"([qkv]|gate|up)_proj.weight", name)
    peak = max(w.abs().max().item() for key, w in weights.items() if re.match(stack, key))
    return four_over_six(weight, peak, rule or "mse")


@pytest.mark.parametrize(
    ("method", "rule"),
    [("rtn", ""), ("fp8", ""), ("mxfp4", ""), ("nvfp4", "")]
    + [("nvfp4", rule) for rule in ("mae", "abs_max", "static_6", "static_4")],
)
def test_weights_are_rounded_as_the_format_says(method, rule, fine_source, tmp_path):
    report = quantize(fine_source, tmp_path, method, *(("--scale-rule", rule) if rule else ()))
    weights, written = read_tensors(fine_source), read_tensors(tmp_path)
    modules = quantized_modules(written)
    assert {f"{name}.weight" for name in modules} == {k for k in weights if "_proj.weight" in k}

    errors = []
    for name, module in modules.items():
        weight, values = weights[f"{name}.weight"].float(), decode(module)
        expected = expected_values(method, rule, name, weights).float()
        # Where two choices lose the same, either is right. Very few scales are that close to a tie.
        losses = [
            (x - weight).reshape(-1, 16).norm(NORMS.get(rule, 2), 1) for x in (values, expected)
        ]
        assert ((losses[0] - losses[1]).abs() > 1e-6).sum() <= 2, name
        if ".0." in name:
            errors.append((values - weight, weight, weight.numel()))
    plain_names = weights.keys() - {f"{name}.weight" for name in modules}
    assert all(torch.equal(written[name], weights[name]) for name in plain_names)
    assert dequantize(written).keys() == weights.keys()

    first_layer = [t for name, module in modules.items() if ".0." in name for t in module.values()]
    assert report["layers"][0]["weight_error"] == pytest.approx(root_mean(errors), rel=1e-3)
    assert report["layers"][0]["bytes"] == sum(tensor.nbytes for tensor in first_layer)
    assert report["bytes"] == sum(tensor.nbytes for tensor in written.values())


@pytest.mark.parametrize("method", ["rtn", "awq", "fp8", "mxfp4", "nvfp4", "awq-nvfp4"])
def test_baton_reads_the_weights_that_it_wrote(method, plain, source, text, tmp_path):
    quantize(source, tmp_path / "out", method, *calibration(text))
    decoded = as_plain(plain, tmp_path / "out")
    decoded.save_pretrained(tmp_path / "decoded")
    result = perplexity(tmp_path / "out", text, "--reference", tmp_path / "decoded")
    # What is left is the rounding of activations. On Hopper, FP8's have no more bits than it has.
    lost = divergences(scored_logprobs(plain, text), scored_logprobs(decoded, text)).mean()
    assert result["kl_divergence"] < (3 if method == "fp8" and not ON_CPU else 0.1) * lost


def test_perplexity_compares_with_a_reference(plain, source, text, tmp_path):
    other = copy.deepcopy(plain)
    other.model.layers[1].mlp.down_proj.weight.mul_(0.25)
    other.bfloat16().save_pretrained(tmp_path)
    result = perplexity(tmp_path, text, "--reference", source)

    theirs, ours = scored_logprobs(plain, text), scored_logprobs(other.float(), text)
    kl = divergences(theirs, ours)
    agreement = (theirs.argmax(-1) == ours.argmax(-1)).float().mean().item()
    assert 0.2 < agreement < 0.8
    close = 1e-3 if ON_CPU else 3e-2
    assert math.log(result["perplexity"]) == pytest.approx(loss_of(ours, text), abs=close)
    assert math.log(result["reference_perplexity"]) == pytest.approx(
        loss_of(theirs, text), abs=close
    )
    assert result["kl_divergence"] == pytest.approx(kl.mean().item(), rel=close)
    assert result["kl_standard_error"] == pytest.approx(kl.std().item() / len(kl) ** 0.5, rel=close)
    assert result["top1_agreement"] == pytest.approx(agreement, abs=close)

    itself = perplexity(source, text, "--reference", source)
    assert (itself["kl_divergence"], itself["top1_agreement"]) == (0, 1)
    config = json.loads((tmp_path / "config.json").read_text()) | {"vocab_size": 300}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = error_of("perplexity", source, "--text", text, "--reference", tmp_path)
    assert "--reference: its vocabulary has 300 tokens" in message


def make_channels_uneven(folder: Path) -> None:
    """As in real models, some inputs of every projection become far larger than the others."""
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    is_gemma = "gemma" in (folder / "config.json").read_text()
    for name, tensor in tensors.items():
        is_norm = re.search(r"(layers|h)\.\d+\.[^.]*(norm|ln_\d)\.weight", name)
        if is_norm or re.search(r"\.(v_proj|up_proj|w3)\.weight", name):
            sizes = torch.where(torch.arange(len(tensor)) % 16 == 3, 3.0, 0.4)
            offset = 1 if is_norm and is_gemma else 0
            tensor.copy_((tensor + offset) * (sizes if is_norm else sizes[:, None]) - offset)
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")


def one_model_of_each_kind() -> list[str]:
    kinds = {(m.config["model_type"], "stacked" in name): name for name, m in TINY_MODELS.items()}
    return sorted({*kinds.values(), "llama-biases-sharded", "gpt2"})


@pytest.mark.parametrize("name", one_model_of_each_kind())
def test_awq_loses_less_than_rounding_alone_in_every_family(name, text, tmp_path):
    """A scale that was not undone exactly would lose far more."""
    model = write_tiny_model(name, tmp_path / "model")
    make_channels_uneven(model)
    unseen = write_text(tmp_path / "unseen", NUM_SAMPLES, seed=1)
    lost = {}
    for method in ("rtn", "awq"):
        quantize(model, tmp_path / method, method, *calibration(text))
        lost[method] = perplexity(tmp_path / method, unseen, "--reference", model)["kl_divergence"]
    assert lost["awq"] < 0.75 * lost["rtn"]


def inputs_of_projections(model, text: Path) -> dict[str, torch.Tensor]:
    inputs = {}
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, args, n=name: inputs.update({n: args[0]}))
    model(samples(text))
    return inputs


@pytest.fixture(scope="module")
def e8p(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("e8p")
    return folder, quantize(source, folder, "e8p", *calibration(text))


def test_e8p_moves_its_errors_to_where_the_inputs_are_small(e8p, plain, text):
    folder, report = e8p
    inputs, weights = inputs_of_projections(plain, text), plain.state_dict()
    for layer, figures in enumerate(report["layers"]):
        of_weights, of_outputs = [], []
        for name, module in quantized_modules(read_tensors(folder)).items():
            if f".{layer}." in name:
                weight = weights[f"{name}.weight"]
                error, size = decode(module) - weight, weight.numel()
                of_weights.append((error, weight, size))
                of_outputs.append((inputs[name] @ error.T, inputs[name] @ weight.T, size))
        assert figures["weight_error"] == pytest.approx(root_mean(of_weights), rel=0.01)
        assert figures["output_error"] == pytest.approx(root_mean(of_outputs), rel=0.02)
        # The weights are Gaussian, so without feedback both squares would be 0.091.
        assert figures["output_error"] ** 2 < 0.07
        assert figures["bits_per_weight"] < 2.15


def test_e8p_without_feedback_loses_under_a_tenth_of_gaussian_weights(
    plain, source, text, tmp_path
):
    quantize(source, tmp_path, "e8p", *calibration(text), "--damping", 1000)
    for name, module in quantized_modules(read_tensors(tmp_path)).items():
        weight = plain.get_submodule(name).weight
        assert (decode(module) - weight).square().sum() < 0.1 * weight.square().sum(), name


def as_other_producers_may(tensors: dict, config: dict) -> None:
    """Real multipliers, a scale for each row, and sides whose signs are merged away."""
    generator = torch.Generator().manual_seed(0)
    for name, module in quantized_modules(tensors).items():
        sizes = [0.7 + 0.6 * torch.rand(len(module[s]), generator=generator) for s in ("SU", "SV")]
        tensors[f"{name}.SU"] = (module["SU"] * sizes[0]).half()
        tensors[f"{name}.Wscale"] = (module["Wscale"] * sizes[1]).half()
        if name.endswith("down_proj"):
            del tensors[f"{name}.SV"]
    config |= {"per_channel": True, "merge_suv": True}


def edited_copy(folder: Path, to: Path, edit) -> Path:
    """With its configuration only in the file beside config.json."""
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_text())
    quantization = config.pop("quantization_config")
    edit(tensors, quantization)
    to.mkdir(exist_ok=True)
    save_file({k: v.clone() for k, v in tensors.items()}, to / "model.safetensors")
    (to / "config.json").write_text(json.dumps(config))
    (to / "quantization_config.json").write_text(json.dumps(quantization))
    return to


@pytest.mark.parametrize("edit", [None, as_other_producers_may])
def test_e8p_is_served_as_transformers_runs_its_decoded_weights(edit, e8p, plain, tmp_path):
    folder = edited_copy(e8p[0], tmp_path, edit) if edit else e8p[0]
    with serve(folder, "--quantization", "e8p", *SMALL_SERVER) as server:
        runs = [complete(server, tuple(random_tokens(length)), 8) for length in (3, 200)]
    reference = as_plain(plain, folder)
    exact = reference_logprobs(reference, runs)
    errors = compare(runs, exact, reference_logprobs(reference.bfloat16(), runs))
    assert errors.baton < (CPU_TOLERANCE if ON_CPU else ROUNDING_ALLOWANCE * errors.transformers)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, config: config.update(use_rand=False), "needs a Hadamard table"),
        (lambda _, config: config.update(codebook="E8P12RVQ4B"), "use E8P12"),
        (lambda t, _: t.pop("model.layers.1.mlp.down_proj.had_left"), "down_proj.had_left"),
        (lambda t, _: t.pop("model.layers.1.mlp.up_proj.SU"), "no tensor model.layers.1.mlp.up_"),
        (lambda t, _: t["model.layers.0.mlp.up_proj.SV"].fill_(math.nan), "SV holds NaN"),
    ],
)
def test_e8p_that_cannot_be_decoded_is_refused(edit, message, e8p, text, tmp_path):
    folder = edited_copy(e8p[0], tmp_path, edit)
    assert message in error_of("perplexity", folder, "--text", text, *DEVICE_FLAGS)


def test_e8p_is_refused_for_several_ranks(e8p):
    flags = ("--tensor-parallel-size", 2, "--device", "cpu", "--port", 0, "--grpc-port", 0)
    assert "neither be divided by --tensor-parallel-size" in error_of("worker", e8p[0], *flags)


def test_e8p_has_dummy_weights(source, text):
    result = perplexity(source, text, "--load-format", "dummy", "--quantization", "e8p")
    # Small random weights predict every token about alike.
    assert result["perplexity"] == pytest.approx(VOCAB_SIZE, rel=0.2)
