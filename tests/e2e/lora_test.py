"""LoRA adapters that PEFT wrote compute what PEFT does: alone, mixed, sharded and quantized."""

import contextlib
import copy
import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.e2e import quantized_test
from tests.support.adapters import write_adapter
from tests.support.clients import post
from tests.support.commands import FREE_PORTS, error_of
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    Run,
    compare,
    complete,
    reference_logprobs,
)
from tests.support.quantized_models import in_device_type, input_rounding, rounding_inputs
from tests.support.server import Argument, Server, serve
from tests.support.tiny_models import random_tokens, write_tiny_model

# PEFT warns of the odd settings, and of models that have no folder.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA = "llama-biases-sharded"
SMALL_SERVER = ("--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--kv-cache-tokens", 2048)
DEVICE_FLAGS = ("--threads", 1) if ON_CPU else ("--dtype", "bfloat16")
CONFIGS: dict[str, dict[str, Any]] = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    # PEFT's default modules, such as the query and value alone.
    "default": {"r": 3, "lora_alpha": 5, "use_rslora": True},
    "uneven": {
        "r": 20,
        "lora_alpha": 20,
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 40, "mlp.c_fc": 4},
        "alpha_pattern": {"1.mlp.down_proj": 60, "c_proj": 7},
    },
}


def load(folder: Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def start(folder: Path, *flags: Argument) -> contextlib.AbstractContextManager[Server]:
    return serve(folder, *SMALL_SERVER, *DEVICE_FLAGS, *flags, env={"BATON_SHARE_GPU": "1"})


def modules(folder: Path, *names: str) -> list[Argument]:
    return ["--lora-modules", *(f"{name}={folder / name}" for name in names)]


def run_together(server: Server, names: list[str]) -> dict[str, list[Run]]:
    """Each model gets the same prompts, so KV that one took from another would show."""
    jobs = [(name, tuple(random_tokens(length))) for length in (2, 75) for name in names]
    with ThreadPoolExecutor(len(jobs)) as pool:
        runs = list(pool.map(lambda j: complete(replace(server, model=j[0]), j[1], 12), jobs))
    return {name: runs[index :: len(names)] for index, name in enumerate(names)}


def assert_matches(runs: list[Run], reference: PreTrainedModel, rounded: PreTrainedModel) -> None:
    errors = compare(runs, reference_logprobs(reference, runs), reference_logprobs(rounded, runs))
    bound = max(CPU_TOLERANCE, ROUNDING_ALLOWANCE * errors.transformers)
    assert errors.baton <= bound, errors
    assert errors.shortfall <= 2 * bound, errors


@pytest.mark.parametrize(
    ("name", "size"), [(LLAMA, 1), ("gpt2", 1), (LLAMA, 2), *([(LLAMA, 4), ("gpt2", 3)] * ON_CPU)]
)
def test_a_mixed_batch_matches_peft(tmp_path: Path, name: str, size: int) -> None:
    folder = write_tiny_model(name, tmp_path / "base")
    adapters = tmp_path / "my adapters, v2"
    references = {"base": load(folder)}
    for adapter, config in CONFIGS.items():
        references[adapter] = write_adapter(references["base"], adapters / adapter, **config)
    # With fewer slots than adapters, they take turns.
    flags = ["--served-model-name", "base", "--max-loras", 2, "--tensor-parallel-size", size]
    with start(folder, *flags, *modules(adapters, *CONFIGS)) as server:
        first, again = (run_together(server, list(references)) for _ in range(2))
    assert len({runs[1].tokens for runs in first.values()}) == len(references)
    assert all(runs[1].cached_tokens > 0 for runs in again.values())
    for adapter, reference in references.items():
        rounded = reference if ON_CPU else copy.deepcopy(reference).bfloat16()
        assert_matches(first[adapter] + again[adapter], reference, rounded)


def test_a_mixed_batch_equals_separate_runs(tmp_path: Path) -> None:
    folder = write_tiny_model(LLAMA, tmp_path / "base")
    for adapter, config in CONFIGS.items():
        write_adapter(load(folder), tmp_path / adapter, **config)
    flags = ["--deterministic", "--no-enable-prefix-caching", *modules(tmp_path, *CONFIGS)]
    with start(folder, *flags) as server:
        for name, runs in run_together(server, [server.model, *CONFIGS]).items():
            for run in runs:
                assert complete(replace(server, model=name), run.prompt, len(run.tokens)) == run


@pytest.mark.parametrize("name", ["awq", "fp8-channel"])
def test_a_quantized_base(tmp_path: Path, name: str) -> None:
    base = quantized_test.write_model(name, tmp_path)
    reference = write_adapter(base, tmp_path / "all", **CONFIGS["all"])
    rounded = write_adapter(in_device_type(base), tmp_path / "all", **CONFIGS["all"])
    with start(tmp_path, *modules(tmp_path, "all")) as server:
        runs = run_together(server, ["all"])["all"]
    with rounding_inputs(rounded, input_rounding(name)):
        assert_matches(runs, reference, rounded)


@pytest.fixture(scope="module")
def root(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Has the model in `base`, and a good adapter in `adapters/good`."""
    folder = tmp_path_factory.mktemp("lora")
    base = load(write_tiny_model(LLAMA, folder / "base"))
    write_adapter(base, folder / "adapters/good", **CONFIGS["all"])
    return folder


@pytest.fixture(scope="module")
def server(root: Path) -> Iterator[Server]:
    with start(root / "base", "--lora-dir", root / "adapters") as server:
        yield server


def refusal_of(server: Server, path: object) -> str:
    body = {"lora_name": "bad", "lora_path": str(path)}
    response = server.http.post("/v1/load_lora_adapter", json=body)
    assert response.status_code in (400, 404), response.text
    assert "bad" not in [model["id"] for model in server.http.get("/v1/models").json()["data"]]
    return str(response.json()["error"]["message"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head", "q_proj"]}, "lm_head"),
        ({"alpha_pattern": {".*q_proj": 3}}, "alpha_pattern..*q_proj is a regular expression"),
        ({"r": 17}, "rank 17, but --max-lora-rank is 16"),
    ],
)
def test_more_than_plain_lora_is_refused(
    server: Server, root: Path, config: dict[str, Any], cause: str
) -> None:
    write_adapter(load(root / "base"), root / "adapters/odd", **config)
    assert cause in refusal_of(server, "odd")


def test_damaged_adapters_are_refused(server: Server, root: Path) -> None:
    folder = Path(shutil.copytree(root / "adapters/good", root / "adapters/damaged"))
    weights = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    module = "model.layers.1.mlp.up_proj"
    key = f"base_model.model.{module}.lora_B.weight"
    for changed, cause in [
        ({name: tensor for name, tensor in tensors.items() if name != key}, "has no lora_B"),
        (tensors | {key: tensors[key][1:]}, f"{module} adapts a matrix of 191 x 128"),
        (tensors | {key: tensors[key][:, 1:].contiguous()}, "a lora_B of rank 7"),
        (tensors | {key: tensors[key] / 0}, "not finite"),
        ({n.replace(".layers.", ".blocks."): t for n, t in tensors.items()}, "cannot be adapted"),
    ]:
        save_file(changed, weights)
        assert cause in refusal_of(server, "damaged")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert weights.name in refusal_of(server, "damaged")
    weights.rename(folder / "adapter_model.bin")
    assert "pickle" in refusal_of(server, "damaged")
    assert "--lora-modules a=" in error_of(
        "worker", root / "base", *FREE_PORTS, "--lora-modules", f"a={folder}"
    )


def test_what_is_reloaded_under_a_name_finds_nothing_of_the_old_in_the_cache(
    server: Server, root: Path
) -> None:
    base, folder = load(root / "base"), root / "adapters/changing"
    prompt = tuple(random_tokens(75))
    # Each differs from the first only in its scale, its modules or its values.
    changes: list[dict[str, Any]] = [
        {},
        {"lora_alpha": 4},
        {"target_modules": ["v_proj"]},
        {"seed": 1},
    ]
    for change in changes:
        reference = write_adapter(base, folder, **CONFIGS["all"] | change)
        post(server, "/v1/load_lora_adapter", lora_name="a", lora_path=folder.name)
        runs = [complete(replace(server, model="a"), prompt, 12) for _ in range(2)]
        post(server, "/v1/unload_lora_adapter", lora_name="a")
        assert [run.cached_tokens for run in runs] == [0, 64]
        rounded = reference if ON_CPU else copy.deepcopy(reference).bfloat16()
        assert_matches(runs, reference, rounded)


def test_only_the_configured_folder_is_read(server: Server, root: Path) -> None:
    outside = shutil.copytree(root / "adapters/good", root / "outside")
    (root / "adapters/link").symlink_to(outside)
    for path in (outside, "../outside", "link", "../missing"):
        assert "leads out of --lora-dir" in refusal_of(server, path)
    assert '--lora-dir has no "missing"' in refusal_of(server, "missing")


def test_a_config_from_a_windows_editor_loads_alike(server: Server, root: Path) -> None:
    config = Path(shutil.copytree(root / "adapters/good", root / "adapters/é 2"))
    config /= "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=4)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    # Under one name, a second load succeeds only if the adapter is the same.
    for path in ("good/", config.parent):
        body = {"lora_name": "good", "lora_path": str(path)}
        assert server.http.post("/v1/load_lora_adapter", json=body).json() == {"num_workers": 1}
