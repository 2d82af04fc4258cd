"""Counters show that KV which has moved, to a peer or to the host tier, is not computed again.

The model is tiny and random. Every output is compared with one computed from nothing, in its exact
logprobs, so a wrong block shows.
"""

import signal
from pathlib import Path

import pytest

from tests.support.cluster import (
    BLOCK_SIZE,
    MAX_TAIL_TOKENS,
    WorkerSpec,
    blocks,
    kill,
    paused,
    prefill_tokens,
    small_worker,
    start_cluster,
    terminate,
    write_random_model,
)
from tests.support.commands import output_of
from tests.support.server import STOP_SECONDS, Argument, Server, wait_until
from tests.support.streams import (
    Stream,
    assert_as_undisturbed,
    complete,
    random_tokens,
    running,
    sampled,
)

PROMPT_BLOCKS = 40
PROMPT_TOKENS = PROMPT_BLOCKS * BLOCK_SIZE + 5


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_random_model(tmp_path_factory.mktemp("model"), seed=0)


def prompt(seed: int) -> list[int]:
    return random_tokens(PROMPT_TOKENS, seed)


def assert_computed_only_tails(destination: Server, num_sequences: int) -> None:
    """It has received every prompt, and computed at most what was decoded during the transfers."""
    assert blocks(destination, "received") >= num_sequences * PROMPT_BLOCKS
    assert prefill_tokens(destination) <= num_sequences * MAX_TAIL_TOKENS


@pytest.mark.parametrize("how", ["SIGTERM", "baton drain"])
def test_drain_moves_the_kv(model: Path, how: str) -> None:
    specs = [small_worker(model), small_worker(model, "--role", "decode")]
    with start_cluster(specs) as cluster:
        source, destination = cluster.live_workers()
        requests = [sampled(prompt(seed), None) for seed in range(3)]
        with running(cluster.router, requests) as streams:
            if how == "SIGTERM":
                source.process.terminate()
            else:
                output_of("drain", source.grpc_target, "--target", cluster.router.grpc_target)
            assert source.process.wait(STOP_SECONDS) == 0
            for stream in streams:
                stream.wait_for_tokens(8)
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="drain", result="moved") == cluster.handoffs() == 3
        assert cluster.failovers() == 0
        assert_computed_only_tails(destination, 3)
        assert cluster.status(destination)["transport"]
        for stream in streams:
            assert_as_undisturbed(cluster.router, stream)


def split_specs(prefill_model: Path, decode_model: Path, *flags: Argument) -> list[WorkerSpec]:
    return [
        small_worker(prefill_model, "--role", "prefill", *flags),
        small_worker(decode_model, "--role", "decode", *flags),
    ]


def test_split_computes_each_prompt_once(model: Path) -> None:
    with start_cluster(split_specs(model, model)) as cluster:
        prefill, decode = cluster.live_workers()
        with running(cluster.router, [sampled(prompt(seed), None) for seed in range(3)]) as streams:
            cluster.wait_for_handoffs(3)
            prefill.wait_for_metric("baton_worker_num_seqs_running", 0)
            decode.wait_for_metric("baton_worker_num_seqs_running", 3)
            for stream in streams:
                stream.wait_for_tokens(8)
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="split", result="moved") == cluster.handoffs() == 3
        assert prefill_tokens(prefill) == 3 * PROMPT_TOKENS
        assert blocks(prefill, "sent") == blocks(decode, "received")
        assert_computed_only_tails(decode, 3)
        terminate(prefill)
        for stream in streams:
            assert_as_undisturbed(cluster.router, stream)


def test_a_burst_outlives_its_prefill_worker_and_a_new_one_pairs_again(model: Path) -> None:
    with start_cluster(split_specs(model, model)) as cluster:
        streams = [Stream(cluster.router, sampled(prompt(seed), 64)) for seed in range(16)]
        cluster.wait_for_handoffs(1)
        kill(cluster.workers[0])
        assert [len(stream.result()[0].token_ids) for stream in streams] == [64] * 16

        # It has the address of the old one.
        cluster.start_workers(0)
        moved = cluster.handoffs(kind="split", result="moved")
        with running(cluster.router, [sampled(prompt(16), None)]) as (late,):
            cluster.wait_for_handoffs(moved + 1, kind="split", result="moved")
            late.wait_for_tokens(8)
        cluster.wait_until_all_is_free()
        terminate(cluster.workers[0])
        for stream in (streams[0], streams[-1], late):
            assert_as_undisturbed(cluster.router, stream)


def test_cancelling_during_a_split_leaks_nothing(model: Path) -> None:
    # Otherwise a timeout would clean up what the cancellation had left.
    never = 600
    specs = split_specs(model, model, "--handoff-timeout", never)
    with start_cluster(specs, "--worker-timeout", never) as cluster:
        prefill, decode = cluster.live_workers()
        # The hand-off stays open for as long as its destination is frozen.
        decode.process.send_signal(signal.SIGSTOP)
        with running(cluster.router, [sampled(prompt(0), None)]) as (stream,):
            stream.wait_for_tokens(4)
        cluster.wait_for_handoffs(1, kind="split", result="abandoned")
        decode.process.send_signal(signal.SIGCONT)
        cluster.wait_until_all_is_free()

        # These end, or are cancelled, before, during and after their transfers.
        for first in range(1, 25, 8):
            seeds = range(first, first + 8)
            ending = [Stream(cluster.router, sampled(prompt(s), 1 + s % 5)) for s in seeds[:4]]
            cancelled = [Stream(cluster.router, sampled(prompt(s), None)) for s in seeds[4:]]
            for num_tokens, stream in enumerate(cancelled):
                stream.wait_for_tokens(num_tokens)
                stream.cancel()
            for stream in ending + cancelled:
                stream.result()
        cluster.wait_until_all_is_free()
        assert blocks(prefill, "sent") > 0
        assert cluster.handoffs(result="failed") == 0


def test_sigterm_ends_a_worker_whose_transfer_is_stuck(model: Path) -> None:
    never = 600
    specs = split_specs(model, model, "--handoff-timeout", never, "--drain-timeout", 1)
    with start_cluster(specs, "--worker-timeout", never) as cluster:
        prefill, decode = cluster.live_workers()
        decode.process.send_signal(signal.SIGSTOP)
        with running(cluster.router, [sampled(prompt(0), None)]) as (stream,):
            stream.wait_for_tokens(4)
            # The destination asks for the blocks only now that the source cannot answer.
            with paused(prefill):
                decode.process.send_signal(signal.SIGCONT)
                decode.wait_for_metric("baton_worker_num_handoffs", 1)
                terminate(decode)
            stream.wait_for_tokens(8)
        cluster.wait_until_all_is_free()
        assert cluster.failovers() == 0
        assert_as_undisturbed(cluster.router, stream)


def test_peer_with_other_weights_is_refused_by_name(model: Path, tmp_path: Path) -> None:
    with start_cluster(split_specs(model, write_random_model(tmp_path, seed=1))) as cluster:
        prefill, decode = cluster.live_workers()
        with running(cluster.router, [sampled(prompt(0), None)]) as (stream,):
            decode.wait_for_metric("baton_worker_num_seqs_running", 1)
            stream.wait_for_tokens(8)
            wait_until(lambda: decode.metric("baton_worker_generation_tokens_total"), "a token")
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="split", result="refused") == cluster.handoffs() == 1
        pair = f"from worker {prefill.grpc_target} to {decode.grpc_target}"
        assert f"{pair}: they differ in KV model" in cluster.router.log()
        assert blocks(decode, "received") == 0
        assert prefill_tokens(decode) >= PROMPT_TOKENS


def test_prefix_is_fetched_from_a_peer(model: Path) -> None:
    # A decode worker gets prompts only while it is alone.
    specs = [small_worker(model, "--role", "decode"), small_worker(model)]
    with start_cluster(specs, num_started=1) as cluster:
        request = sampled(prompt(0), 8)
        computed = complete(cluster.router, request)
        cluster.start_workers(1)
        fetched = complete(cluster.router, request)
        cluster.wait_until_all_is_free()

        peer, worker = cluster.live_workers()
        assert fetched.choices == computed.choices
        assert cluster.handoffs(kind="prefix_fetch", result="moved") == cluster.handoffs() == 1
        assert blocks(peer, "sent") == blocks(worker, "received") == PROMPT_BLOCKS
        assert prefill_tokens(worker) == PROMPT_TOKENS % BLOCK_SIZE
        assert fetched.cached_tokens == PROMPT_BLOCKS * BLOCK_SIZE


def test_kv_pressure_moves_sequences_to_a_peer(model: Path) -> None:
    # Three prompts fill the first worker's cache, and the fourth waits there.
    context = 3 * PROMPT_TOKENS + 16 * BLOCK_SIZE
    specs = [
        small_worker(model, "--max-model-len", context, kv_cache_tokens=context),
        small_worker(model, "--max-model-len", context, "--role", "decode"),
    ]
    with start_cluster(specs) as cluster:
        with running(cluster.router, [sampled(prompt(seed), None) for seed in range(4)]) as streams:
            for stream in streams:
                stream.wait_for_tokens(8)
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="rebalance", result="moved") >= 1
        assert blocks(cluster.workers[1], "received") >= PROMPT_BLOCKS
        assert cluster.failovers() == 0
        for stream in streams:
            assert_as_undisturbed(cluster.router, stream)


@pytest.mark.parametrize(("swap_space", "restored"), [(0.1, PROMPT_BLOCKS), (0, 0)])
def test_host_tier_restores_what_was_evicted(model: Path, swap_space: float, restored: int) -> None:
    capacity = (PROMPT_BLOCKS + 1) * BLOCK_SIZE
    spec = small_worker(model, "--swap-space", swap_space, kv_cache_tokens=capacity)
    with start_cluster([spec]) as cluster:
        first, _, again = (complete(cluster.router, sampled(prompt(s), 8)) for s in (0, 1, 0))
        cluster.wait_until_all_is_free()

        assert again.choices == first.choices
        assert blocks(cluster.workers[0], "restored") == restored
        assert prefill_tokens(cluster.workers[0]) == 3 * PROMPT_TOKENS - restored * BLOCK_SIZE
