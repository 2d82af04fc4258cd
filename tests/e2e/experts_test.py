"""The rest of the server works on a model with experts and latent attention.

On the CPU, --cpu-experts changes nothing, and tests/worker/engine/experts_test.cc covers it with a
fake GPU. With BATON_TEST_DEVICE=cuda it is checked here.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.cluster import BLOCK_SIZE, WorkerSpec, blocks, prefill_tokens, start_cluster
from tests.support.commands import FREE_PORTS, error_of, output_of
from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    ROUNDING_ALLOWANCE,
    Run,
    compare,
    complete,
    load_reference,
    reference_logprobs,
)
from tests.support.server import device, serve, write_dummy_model
from tests.support.tiny_models import random_tokens, write_tiny_model

SMALL_SERVER = ("--threads", 1, "--max-num-seqs", 4, "--max-num-batched-tokens", 256)
SMALL_CACHE = ("--kv-cache-tokens", 1024)
SHARE_GPU = {"BATON_SHARE_GPU": "1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_tiny_model("deepseek-v3", tmp_path_factory.mktemp("model"))


def check(folder: Path, runs: list[Run]) -> None:
    exact = reference_logprobs(load_reference(folder, torch.float32), runs)
    rounded = exact if ON_CPU else reference_logprobs(load_reference(folder, torch.bfloat16), runs)
    errors = compare(runs, exact, rounded)
    bound = max(CPU_TOLERANCE, ROUNDING_ALLOWANCE * errors.transformers)
    print(f"logprobs off by {errors.baton:.2e}, bound {bound:.2e}")
    assert errors.baton <= bound
    assert errors.shortfall <= 2 * bound


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)], ids=lambda s: f"{s[0]}_to_{s[1]}")
def test_latents_move_between_sizes(model: Path, sizes: tuple[int, int]) -> None:
    flags = (*SMALL_SERVER, *SMALL_CACHE, "--handoff-buffer-mb", 4, "--served-model-name", "test")
    specs = [
        WorkerSpec(model, (*flags, "--role", role, "--tensor-parallel-size", size), env=SHARE_GPU)
        for role, size in zip(("prefill", "decode"), sizes, strict=True)
    ]
    prompt = tuple(random_tokens(10 * BLOCK_SIZE + 3))
    with start_cluster(specs) as cluster:
        _, decode = cluster.live_workers()
        # So short a sequence may end before it has moved.
        for attempt in range(20):
            run = complete(cluster.router, (attempt, *prompt), 88)
            if prefill_tokens(decode) > 0:
                break
        assert blocks(decode, "received") >= 10
        assert 0 < prefill_tokens(decode) < 6 * BLOCK_SIZE
    check(model, [run])


def test_bits_survive_batching_drafts_and_the_host_tier(model: Path) -> None:
    tokens = random_tokens(400)
    prompts = [tuple(tokens[start : start + 50] * 2) for start in range(0, 400, 100)]
    with serve(model, *SMALL_SERVER, *SMALL_CACHE, "--deterministic") as server:
        alone = [complete(server, prompt) for prompt in prompts]
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    flags = ("--kv-cache-tokens", 256, "--swap-space", 0.1, "--deterministic")
    with serve(model, *SMALL_SERVER, *flags, "--speculative-config", json.dumps(drafts)) as server:
        with ThreadPoolExecutor(len(prompts)) as pool:
            together = list(pool.map(lambda prompt: complete(server, prompt), prompts))
        again = [complete(server, prompt) for prompt in prompts]
        assert blocks(server, "restored") > 0
        assert server.metric("baton_spec_decode_num_draft_tokens_total") > 0
    for runs in (together, again):
        assert [run.logprobs for run in runs] == [run.logprobs for run in alone]
    assert [run.cached_tokens for run in again] == [6 * BLOCK_SIZE] * len(prompts)


def test_perplexity(model: Path, tmp_path: Path) -> None:
    text = bytes(32 + token % 95 for token in random_tokens(200))  # Bytes are tokens.
    (tmp_path / "text").write_bytes(text)
    flags = ("--text", tmp_path / "text", "--device", device(), "--json")
    result = json.loads(output_of("perplexity", model, *flags))

    def losses(dtype: torch.dtype) -> torch.Tensor:
        tokens = torch.tensor([list(text)])
        with torch.inference_mode():
            logits = load_reference(model, dtype)(tokens).logits[0, 100:-1].float()
        return torch.nn.functional.cross_entropy(logits, tokens[0, 101:], reduction="none")

    exact = losses(torch.float32)
    rounding = 0 if ON_CPU else (losses(torch.bfloat16) - exact).square().mean().sqrt().item()
    bound = max(CPU_TOLERANCE, ROUNDING_ALLOWANCE * rounding)
    assert math.log(result["perplexity"]) == pytest.approx(exact.mean().item(), abs=bound)


@pytest.mark.skipif(ON_CPU, reason="needs a GPU")
@pytest.mark.parametrize("count", ["all", 3])
@pytest.mark.parametrize(
    "name", ["qwen3-moe", "qwen2-moe-dense-layer-window-stacked", "deepseek-v3"]
)
def test_experts_on_the_cpu(name: str, count: str | int, tmp_path: Path) -> None:
    folder = write_tiny_model(name, tmp_path)
    with serve(folder, *SMALL_SERVER, *SMALL_CACHE, "--cpu-experts", count) as server:
        # For the last, the GPU fetches the CPU's experts.
        runs = [complete(server, tuple(random_tokens(length))) for length in (1, 15, 200)]
        assert f"{8 if count == 'all' else count} of 8 experts in each layer run" in server.log()
    check(folder, runs)


def test_a_count_that_cannot_work_is_refused(model: Path, tmp_path: Path) -> None:
    flags = (*FREE_PORTS, "--device", device(), "--load-format", "dummy", "--cpu-experts")
    assert "all, auto or a number" in error_of("worker", model, *flags, "half")
    assert "from 0 to the 8 experts of a layer, not 9" in error_of("serve", model, *flags, 9)
    write_dummy_model(tmp_path)
    assert "LlamaForCausalLM has none" in error_of("worker", tmp_path, *flags, "all")
