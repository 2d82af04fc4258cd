"""`baton serve` computes what transformers computes, however the work is scheduled.

The reference is transformers in float32, fed the tokens that Baton chose. On the CPU, each of
those must be the reference's best, which makes the whole output its greedy one, and logprobs must
be within 1e-3. With BATON_TEST_DEVICE=cuda, Baton runs in bfloat16 and in float16, and may be off
by twice as much as transformers itself is in that type on the same tokens.

Each test starts its own small server, so with pytest-xdist they can share a GPU: `-n 12`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests.support.parity import (
    CPU_TOLERANCE,
    NUM_NEW_TOKENS,
    ON_CPU,
    PASSAGE,
    ROUNDING_ALLOWANCE,
    Errors,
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

DTYPES = ["float32"] if ON_CPU else ["bfloat16", "float16"]

BLOCK_SIZE = 16
# One token, exactly one block, past the tiny models' window, and several blocks.
PROMPT_LENGTHS = [1, 16, 37, 100]
SMALL_SERVER = {
    "--max-model-len": 160,
    "--max-num-seqs": len(PROMPT_LENGTHS),
    "--max-num-batched-tokens": 256,
    "--kv-cache-tokens": 1024,
}

ALL_MODELS = [CHAT_MODEL, BASE_MODEL, *TINY_MODELS]
# Between them: real weights, windows on some layers, learned positions, and latents with experts.
SCHEDULED_MODELS = [CHAT_MODEL, "qwen2-window-on-last-layers", "gpt2", "deepseek-v3"]


class Model:
    """A checkpoint, prompts for it, and what transformers makes of them."""

    def __init__(self, folder: Path, tokens: list[int]) -> None:
        self.folder = folder
        self.prompts: list[Tokens] = []
        for length in PROMPT_LENGTHS:
            assert len(tokens) >= length
            self.prompts.append(tuple(tokens[:length]))
            tokens = tokens[length:]
        self._plain_runs: dict[str, list[Run]] = {}
        self._references: dict[str, transformers.PreTrainedModel] = {}

    def serve(self, dtype: str, *flags: Argument) -> contextlib.AbstractContextManager[Server]:
        for flag, value in SMALL_SERVER.items():
            if flag not in flags:
                flags += (flag, value)
        return serve(self.folder, *flags, *(() if ON_CPU else ("--dtype", dtype)))

    def plain_runs(self, dtype: str) -> list[Run]:
        """One prompt at a time, each in one step, with nothing cached."""
        if dtype not in self._plain_runs:
            with self.serve(dtype) as server:
                self._plain_runs[dtype] = [complete(server, prompt) for prompt in self.prompts]
        return self._plain_runs[dtype]

    def reference(self, dtype: str) -> transformers.PreTrainedModel:
        if dtype not in self._references:
            reference = load_reference(self.folder, getattr(torch, dtype))
            use_gpu = dtype != "float32" and torch.cuda.is_available()
            self._references[dtype] = reference.to("cuda" if use_gpu else "cpu")
        return self._references[dtype]


def measure(model: Model, dtype: str, runs: list[Run]) -> Errors:
    logprobs = {
        name: reference_logprobs(model.reference(name), runs) for name in {"float32", dtype}
    }
    return compare(runs, logprobs["float32"], logprobs[dtype])


type Check = Callable[[list[Run]], None]


@pytest.fixture
def check(
    model: Model, dtype: str, request: pytest.FixtureRequest, capsys: pytest.CaptureFixture[str]
) -> Check:
    """Asserts that runs match the reference, and shows by how much they differ from it."""

    def check_runs(runs: list[Run]) -> None:
        errors = measure(model, dtype, runs)
        bound = CPU_TOLERANCE if dtype == "float32" else ROUNDING_ALLOWANCE * errors.transformers
        # Standard error is the stream that pytest-xdist lets through.
        with capsys.disabled():
            print(
                f"\n{request.node.name}: logprobs off by {errors.baton:.2e}, chosen tokens by "
                f"{errors.greedy_shortfall:.2e}, bound {bound:.2e}",
                file=sys.stderr,
            )
        assert errors.baton <= bound
        assert errors.shortfall <= bound
        assert errors.greedy_shortfall <= (0 if dtype == "float32" else bound)

    return check_runs


@pytest.fixture(scope="module")
def load_model(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[str], Model]]:
    @functools.cache
    def load(name: str) -> Model:
        if name in TINY_MODELS:
            folder = write_tiny_model(name, tmp_path_factory.mktemp(name))
            return Model(folder, random_tokens(sum(PROMPT_LENGTHS)))
        folder = find_real_model(name)
        return Model(
            folder, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PASSAGE).ids
        )

    yield load
    load.cache_clear()


@pytest.fixture
def model(name: str, load_model: Callable[[str], Model]) -> Model:
    return load_model(name)


def num_steps(server: Server) -> float:
    return server.metric("baton_worker_steps_total")


def assert_same_as_plain(model: Model, runs: list[Run], skipped: int = 0) -> None:
    """In 16 bits a near tie may go either way, so there the reference is the only judge."""
    if not ON_CPU:
        return
    for run, whole in zip(runs, model.plain_runs("float32"), strict=True):
        plain = whole.after(skipped)
        assert run.tokens == plain.tokens
        for token, top, plain_top in zip(run.tokens, run.logprobs, plain.logprobs, strict=True):
            assert top[token] == pytest.approx(plain_top[token], abs=CPU_TOLERANCE)


def complete_together_until(server: Server, model: Model, done: Callable[[int], bool]) -> list[Run]:
    """Sends all prompts at once, and again until `done(steps that it took)`.

    A tiny model can finish one request before the next has arrived, so one try may not be enough.
    """
    with ThreadPoolExecutor(len(model.prompts)) as pool:
        for _ in range(50):
            steps_before = num_steps(server)
            # The longest goes first, since a small cache would not admit it after the others.
            runs = list(pool.map(functools.partial(complete, server), model.prompts[::-1]))[::-1]
            if done(int(num_steps(server) - steps_before)):
                return runs
    pytest.fail("the requests never overlapped enough")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ALL_MODELS)
def test_plain(model: Model, dtype: str, check: Check) -> None:
    runs = model.plain_runs(dtype)
    assert [run.cached_tokens for run in runs] == [0] * len(runs)
    check(runs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["qwen3-defaults"])
def test_long_context(model: Model, dtype: str, check: Check) -> None:
    """Long enough that attention is split among cores, and that RoPE's angles are large."""
    with model.serve(dtype, "--max-model-len", 4096, "--kv-cache-tokens", 4096) as server:
        run = complete(server, tuple(random_tokens(3000)))
    check([run])


@pytest.mark.parametrize("dtype", DTYPES[:1])
@pytest.mark.parametrize("name", SCHEDULED_MODELS)
class TestScheduling:
    def test_chunked(self, model: Model, dtype: str, check: Check) -> None:
        chunk = 13
        with model.serve(dtype, "--max-num-batched-tokens", chunk) as server:
            runs = [complete(server, prompt) for prompt in model.prompts]
            num_chunks = sum(-(-length // chunk) for length in PROMPT_LENGTHS)
            assert num_steps(server) >= num_chunks + len(runs) * (NUM_NEW_TOKENS - 1)
        check(runs)
        assert_same_as_plain(model, runs)

    def test_prefix_cached(self, model: Model, dtype: str, check: Check) -> None:
        # The second prompts reach into the first outputs, so they also reuse decoded blocks.
        reused = BLOCK_SIZE + 2
        with model.serve(dtype) as server:
            firsts = [complete(server, prompt, reused) for prompt in model.prompts]
            rest = NUM_NEW_TOKENS - reused
            runs = [complete(server, run.prompt + run.tokens, rest) for run in firsts]
        for run in runs:
            assert run.cached_tokens == (len(run.prompt) - 1) // BLOCK_SIZE * BLOCK_SIZE
        check(runs)
        assert_same_as_plain(model, runs, skipped=reused)

    def test_batched(self, model: Model, dtype: str, check: Check) -> None:
        # With this budget, steps mix decoding with pieces of prompts.
        flags = ["--max-num-batched-tokens", 48, "--no-enable-prefix-caching"]
        with model.serve(dtype, *flags) as server:
            runs = complete_together_until(server, model, lambda steps: steps <= 2 * NUM_NEW_TOKENS)
        check(runs)
        assert_same_as_plain(model, runs)

    def test_preempted(self, model: Model, dtype: str, check: Check) -> None:
        # The prompts fit together, in 12 blocks; with their outputs they need 19.
        with model.serve(dtype, "--kv-cache-tokens", 14 * BLOCK_SIZE) as server:
            runs = complete_together_until(
                server, model, lambda _: server.metric("baton_num_preemptions_total") > 0
            )
        check(runs)
        assert_same_as_plain(model, runs)
