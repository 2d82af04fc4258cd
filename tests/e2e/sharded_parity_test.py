"""A tensor-parallel group of real processes computes what one process computes.

On the CPU, sizes 2, 3 and 4 must give size 1's greedy tokens, and its logprobs within 1e-3. With
BATON_TEST_DEVICE=cuda, two ranks share one GPU over NCCL, with graphs on. There the bound is twice
what rounding to bfloat16 does to transformers on the same tokens.

Integer weights round their inputs, which makes any change in the order of a sum grow past 1e-3. So
quantized_test.py and gguf_test.py hold their shards to transformers instead.
"""

import contextlib
import functools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.parity import (
    CPU_TOLERANCE,
    ON_CPU,
    PASSAGE,
    ROUNDING_ALLOWANCE,
    Run,
    Tokens,
    compare,
    complete,
    find_real_model,
    load_reference,
    reference_logprobs,
)
from tests.support.server import BASE_MODEL, CHAT_MODEL, Argument, Server, serve
from tests.support.tiny_models import TINY_MODELS, random_tokens, write_tiny_model

SIZES = [2, 3, 4] if ON_CPU else [2]
# The second takes two steps, and runs past the tiny models' window.
PROMPT_LENGTHS = [1, 50]
NUM_NEW_TOKENS = 12
SMALL_SERVER = ("--max-model-len", 128, "--max-num-seqs", 2, "--kv-cache-tokens", 256)
DEVICE_FLAGS = ("--threads", 1) if ON_CPU else ("--dtype", "bfloat16")


def start(
    folder: Path, size: int, *flags: Argument, budget: int = 32
) -> contextlib.AbstractContextManager[Server]:
    flags += ("--tensor-parallel-size", size, "--max-num-batched-tokens", budget)
    return serve(folder, *SMALL_SERVER, *DEVICE_FLAGS, *flags, env={"BATON_SHARE_GPU": "1"})


def prompts_from(tokens: list[int]) -> list[Tokens]:
    return [tuple(tokens[-length:]) for length in PROMPT_LENGTHS]


def random_prompts() -> list[Tokens]:
    return prompts_from(random_tokens(max(PROMPT_LENGTHS)))


def complete_together(server: Server, prompts: list[Tokens]) -> list[Run]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(
            pool.map(functools.partial(complete, server, max_tokens=NUM_NEW_TOKENS), prompts)
        )


def weight_bytes(server: Server) -> float:
    """Of rank 0."""
    size, unit = re.findall(r"Weights take ([\d.]+) ([KMG])iB", server.log())[0]
    return float(size) * 1024 ** (1 + "KMG".index(unit))


def largest_difference(runs: list[Run], whole_runs: list[Run]) -> float:
    """Over the logprobs that both report, up to the first token on which they disagree."""
    differences = []
    for run, whole in zip(runs, whole_runs, strict=True):
        for step, (top, whole_top) in enumerate(zip(run.logprobs, whole.logprobs, strict=True)):
            differences += [abs(top[token] - whole_top[token]) for token in top.keys() & whole_top]
            if run.tokens[step] != whole.tokens[step]:
                break
    return max(differences)


def check_on_gpu(folder: Path, runs: list[Run]) -> float:
    """Holds every token to transformers, since a near tie may go either way. Returns the bound."""
    exact, rounded = (
        reference_logprobs(load_reference(folder, dtype), runs)
        for dtype in (torch.float32, torch.bfloat16)
    )
    errors = compare(runs, exact, rounded)
    bound = ROUNDING_ALLOWANCE * errors.transformers
    assert errors.baton <= bound
    assert errors.shortfall <= bound
    return bound


def check_sizes(folder: Path, prompts: list[Tokens], *flags: Argument) -> str:
    """Returns by how much each size differs from size 1."""
    with start(folder, 1, *flags) as server:
        whole_runs = complete_together(server, prompts)
        whole_bytes = weight_bytes(server)
    summaries = []
    for size in SIZES:
        with start(folder, size, *flags) as server:
            runs = complete_together(server, prompts)
            share = weight_bytes(server) / whole_bytes
        if ON_CPU:
            assert [run.tokens for run in runs] == [run.tokens for run in whole_runs], size
        bound = CPU_TOLERANCE if ON_CPU else check_on_gpu(folder, runs)
        difference = largest_difference(runs, whole_runs)
        summaries.append(f"size {size} off by {difference:.1e} of {bound:.1e}, holds {share:.0%}")
        assert difference <= bound, summaries[-1]
        assert share < 0.7, summaries[-1]
    return "; ".join(summaries)


@pytest.mark.parametrize("name", [CHAT_MODEL, BASE_MODEL, *TINY_MODELS])
def test_sizes_agree(name: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    if name in TINY_MODELS:
        folder, prompts = write_tiny_model(name, tmp_path), random_prompts()
    else:
        folder = find_real_model(name)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        prompts = prompts_from(tokenizer.encode(PASSAGE).ids)
    summary = check_sizes(folder, prompts)
    # Standard error is the stream that pytest-xdist lets through.
    with capsys.disabled():
        print(f"\n{name}: {summary}", file=sys.stderr)


@pytest.mark.skipif(not ON_CPU, reason="a GPU rounds the inputs of FP8 weights")
@pytest.mark.parametrize("name", ["llama-biases-sharded", "gpt2"])
def test_sizes_agree_with_fp8_weights(name: str, tmp_path: Path) -> None:
    check_sizes(write_tiny_model(name, tmp_path), random_prompts(), "--quantization", "fp8")


@pytest.mark.skipif(not ON_CPU, reason="in 16 bits a draw may go either way")
def test_every_rank_draws_the_same_tokens(tmp_path: Path) -> None:
    """A rank that drew another token would embed it, and so change all that follows."""
    folder = write_tiny_model("qwen3-defaults", tmp_path)
    sampling = {"seed": 7, "temperature": 2, "top_p": 0.95, "frequency_penalty": 1}
    draws = []
    for size in (1, 3):
        with start(folder, size) as server:
            request = {"model": server.model, "prompt": [1, 2, 3], "max_tokens": 64}
            request |= sampling | {"ignore_eos": True, "return_token_ids": True}
            reply = server.http.post("/v1/completions", json=request).raise_for_status().json()
        draws.append(reply["choices"][0]["token_ids"])
    assert len(set(draws[0])) > 32
    assert draws[1] == draws[0]


def test_deterministic_bits_do_not_depend_on_the_batch(tmp_path: Path) -> None:
    """Three ranks, because a sum of two terms has only one order."""
    folder = write_tiny_model("llama-biases-sharded", tmp_path)
    with start(folder, 3, "--deterministic", budget=64) as server:
        alone = [complete(server, prompt, NUM_NEW_TOKENS) for prompt in random_prompts()]
    with start(folder, 3, "--deterministic", budget=7) as server:
        assert complete_together(server, random_prompts()) == alone
