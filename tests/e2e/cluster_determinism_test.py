"""With --deterministic, a real model's tokens and logprobs do not depend on how it was served."""

from collections.abc import Iterator

import pytest

from tests.support.cluster import (
    BLOCK_SIZE,
    Cluster,
    blocks,
    kill,
    small_worker,
    start_cluster,
    terminate,
)
from tests.support.server import CHAT_MODEL, Server, device, find_model, serve
from tests.support.streams import (
    Choice,
    Json,
    assert_same_tokens,
    complete,
    random_tokens,
    running,
    sampled,
    uncached,
)

PROMPT = random_tokens(75, seed=0)
CACHED_TOKENS = len(PROMPT) // BLOCK_SIZE * BLOCK_SIZE
# Enough to cross into another block, and for a signal to arrive before the end.
LONG_OUTPUT = 32 if device() == "cpu" else 1900
SHORT_OUTPUT = 8
KV_CACHE_TOKENS = 128 if device() == "cpu" else 2048
MODEL_FLAGS = ("--max-model-len", KV_CACHE_TOKENS)


def request(max_tokens: int = SHORT_OUTPUT) -> Json:
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3}
    return uncached(sampled(PROMPT, max_tokens) | penalties)


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    flags = ("--deterministic", "--kv-cache-tokens", 4096, "--handoff-buffer-mb", 4)
    with serve(find_model(CHAT_MODEL), *MODEL_FLAGS, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def alone(server: Server) -> Choice:
    return complete(server, request(LONG_OUTPUT)).choices[0]


@pytest.fixture(scope="module")
def cluster() -> Iterator[Cluster]:
    """Only worker 0 gets prompts, in chunks that end within blocks. It has a host tier."""
    model = find_model(CHAT_MODEL)
    chunks = ("--max-num-batched-tokens", 23, "--swap-space", 0.05)
    first = small_worker(model, *MODEL_FLAGS, *chunks, kv_cache_tokens=KV_CACHE_TOKENS)
    second = small_worker(model, *MODEL_FLAGS, "--role", "decode", kv_cache_tokens=4096)
    with start_cluster([first, second]) as cluster:
        yield cluster


def test_in_a_batch(server: Server, alone: Choice) -> None:
    others = [sampled(random_tokens(1 + 3 * seed, seed), None) for seed in range(6)]
    with running(server, others) as streams:
        assert_same_tokens(complete(server, request()).choices[0], alone)
        assert not any(stream.has_ended for stream in streams)


def test_from_the_cache(server: Server, alone: Choice) -> None:
    repeated = request()
    for cached_tokens in (0, CACHED_TOKENS):
        stream = complete(server, repeated)
        assert stream.cached_tokens == cached_tokens
        assert_same_tokens(stream.choices[0], alone)


def test_in_chunks_and_from_the_host_tier(cluster: Cluster, alone: Choice) -> None:
    worker, repeated = cluster.workers[0], request()
    steps = worker.metric("baton_worker_steps_total")
    assert_same_tokens(complete(cluster.router, repeated).choices[0], alone)
    cluster.wait_until_all_is_free()
    assert worker.metric("baton_worker_steps_total") - steps >= len(PROMPT) // 23 + SHORT_OUTPUT

    complete(cluster.router, sampled(random_tokens(KV_CACHE_TOKENS - 2, seed=1), 1))
    assert_same_tokens(complete(cluster.router, repeated).choices[0], alone)
    assert blocks(worker, "restored") == CACHED_TOKENS // BLOCK_SIZE


def test_after_a_migration(cluster: Cluster, alone: Choice) -> None:
    with running(cluster.router, [request(LONG_OUTPUT)]) as (stream,):
        terminate(cluster.workers[0])
        assert stream.result() == [alone]
    assert cluster.handoffs(kind="drain", result="moved") == 1
    assert blocks(cluster.workers[1], "received") >= CACHED_TOKENS // BLOCK_SIZE
    cluster.start_workers(0)


def test_after_a_crash(cluster: Cluster, alone: Choice) -> None:
    with running(cluster.router, [request(LONG_OUTPUT)]) as (stream,):
        stream.wait_for_tokens(SHORT_OUTPUT)
        kill(cluster.workers[0])
        assert stream.result() == [alone]
    assert cluster.failovers() == 1
    cluster.start_workers(0)
