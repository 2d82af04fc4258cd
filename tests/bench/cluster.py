"""The `routing` and `handoff` sections of `./dev bench`: clusters of real processes.

As a program, it makes single hand-off measurements, or tries them on the CPU with a tiny model.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.bench.shapes import CPU_SHAPE, GPU_SHAPE, SHARED_GPU_SHAPE
from tests.support.cluster import (
    BLOCK_SIZE,
    Cluster,
    WorkerSpec,
    blocks,
    prefill_tokens,
    start_cluster,
)
from tests.support.server import Argument, wait_until, write_dummy_model
from tests.support.streams import (
    Choice,
    Json,
    Stream,
    assert_same_tokens,
    complete,
    random_tokens,
    running,
    sampled,
    uncached,
)


def report(line: str) -> None:
    print(line, flush=True)


def ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def greedy(prompt: list[int], max_tokens: int) -> Json:
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}


@dataclass(frozen=True)
class Conversations:
    """Chats that share a system prompt. Each opens with a document, and grows by every turn."""

    device: str
    model: Path
    system_tokens: int
    document_tokens: int
    message_tokens: int
    reply_tokens: int
    num_conversations: int = 6
    num_turns: int = 6
    num_workers: int = 4
    concurrency: int = 2

    @property
    def context(self) -> int:
        turn_tokens = self.message_tokens + self.reply_tokens
        return self.system_tokens + self.document_tokens + self.num_turns * turn_tokens


CPU_CONVERSATIONS = Conversations("cpu", CPU_SHAPE, 32, 128, 24, 8)
GPU_CONVERSATIONS = [
    Conversations("cuda", model, 512, 4096, 384, 128) for model in (CPU_SHAPE, SHARED_GPU_SHAPE)
]


def converse(cluster: Cluster, workload: Conversations) -> list[Stream]:
    """Plays every turn. Their order is random, so that no rotation falls into step with it."""
    system_prompt = random_tokens(workload.system_tokens, seed=1)
    histories = [
        system_prompt + random_tokens(workload.document_tokens, seed=2 + number)
        for number in range(workload.num_conversations)
    ]
    locks = [threading.Lock() for _ in histories]
    order = list(range(workload.num_conversations)) * workload.num_turns
    random.Random(0).shuffle(order)

    def take_turn(number: int) -> Stream:
        with locks[number]:
            history = histories[number]
            history += random_tokens(workload.message_tokens, seed=len(history))
            turn = complete(cluster.router, greedy(list(history), workload.reply_tokens))
            history += turn.choices[0].token_ids
            return turn

    with ThreadPoolExecutor(workload.concurrency) as pool:
        return list(pool.map(take_turn, order))


def run_routing(workload: Conversations) -> None:
    """Every cache can hold all of the conversations, so round-robin loses nothing to eviction."""
    flags: list[Argument] = ["--load-format", "dummy", "--device", workload.device, "--threads", 1]
    flags += ["--max-model-len", workload.context, "--max-num-seqs", 8]
    flags += ["--kv-cache-tokens", (workload.num_conversations + 1) * workload.context]
    report(
        f"routing, {workload.model.name} on {workload.device}:"
        f" {workload.num_workers} workers, {workload.num_conversations} conversations of"
        f" {workload.num_turns} turns and {workload.context} tokens, {workload.concurrency} at once"
    )
    medians = {}
    for policy in ("cache-aware", "round-robin"):
        specs = [WorkerSpec(workload.model, flags)] * workload.num_workers
        with start_cluster(specs, "--routing", policy) as cluster:
            turns = converse(cluster, workload)
        times = [turn.time_to_first_token for turn in turns]
        medians[policy] = statistics.median(times)
        cached = sum(turn.cached_tokens for turn in turns)
        total = sum(len(turn.request["prompt"]) for turn in turns)
        report(
            f"  {policy}: time to first token {ms(medians[policy])} at the median,"
            f" {ms(statistics.mean(times))} on average; {cached / total:.0%} of tokens cached"
        )
    report(f"  ratio of the medians: {medians['round-robin'] / medians['cache-aware']:.2f}")


@dataclass(frozen=True)
class Scale:
    """The sizes of the hand-off measurements."""

    model: Path
    flags: tuple[Argument, ...]
    long_prompt: int
    num_streams: int
    stream_prompt: int
    # Streams are cancelled long before they have this many.
    max_output: int
    # GiB that hold four long prompts.
    swap_space: float

    def worker(self, *flags: Argument, context: int | None = None) -> WorkerSpec:
        # Left to their caches' sizes, the workers of one model might disagree about it.
        context = context or self.long_prompt + self.max_output
        common = ("--load-format", "dummy", "--max-model-len", context)
        return WorkerSpec(self.model, (*common, *self.flags, *flags))


FULL_SCALE = Scale(
    model=GPU_SHAPE,
    flags=("--device", "cuda", "--gpu-memory-utilization", 0.45),
    long_prompt=8192,
    num_streams=64,
    stream_prompt=1000,
    max_output=2048,
    swap_space=4,
)


def small_scale(folder: Path) -> Scale:
    return Scale(
        model=write_dummy_model(folder, vocab_size=1 << 17),
        flags=("--device", "cpu", "--threads", 1),
        long_prompt=1024,
        num_streams=8,
        stream_prompt=100,
        max_output=2048,
        swap_space=0.1,
    )


def describe_gaps(streams: Iterable[Stream], since: float = 0) -> str:
    gaps = [gap for stream in streams for gap in stream.gaps(since)]
    return f"largest gap between tokens {ms(max(gaps))} (median {ms(statistics.median(gaps))})"


def measure_migration(scale: Scale) -> None:
    """With split roles, every sequence moves while it decodes its first tokens."""
    specs = [scale.worker("--role", "prefill"), scale.worker("--role", "decode")]
    with start_cluster(specs) as cluster:
        destination = cluster.workers[1]

        def totals() -> tuple[float, ...]:
            return (
                cluster.router.metric("baton_handoff_transfer_seconds_sum"),
                cluster.router.metric("baton_handoff_bytes_total"),
                prefill_tokens(destination),
            )

        for number in range(1, 5):
            before = totals()
            request = greedy(random_tokens(scale.long_prompt, number), scale.max_output)
            with running(cluster.router, [request]) as (stream,):
                cluster.wait_for_handoffs(number)
                stream.wait_for_tokens(16)
            cluster.wait_until_all_is_free()
            seconds, size, computed = (b - a for a, b in zip(before, totals(), strict=True))
            report(
                f"migration {number} of {scale.long_prompt} tokens: {size / 2**20:.1f} MiB in"
                f" {ms(seconds)} over {cluster.status(destination)['transport']};"
                f" {describe_gaps([stream])}; {computed:.0f} tokens computed again"
            )
            assert cluster.handoffs(result="moved") == number, "the hand-off did not succeed"


def measure_drain(scale: Scale) -> None:
    """A decode worker gets no prompts, so it has nothing of the streams, and no connection yet."""
    with start_cluster([scale.worker(), scale.worker("--role", "decode")]) as cluster:
        source, destination = cluster.live_workers()
        prompts = [random_tokens(scale.stream_prompt, seed) for seed in range(scale.num_streams)]
        with running(cluster.router, [greedy(p, scale.max_output) for p in prompts]) as streams:
            source.wait_for_metric("baton_worker_num_seqs_running", scale.num_streams)
            start = time.perf_counter()
            source.process.terminate()
            wait_until(
                lambda: (
                    cluster.handoffs(result="moved") >= scale.num_streams
                    or source.process.poll() is not None
                ),
                "the streams to move",
            )
            moved = time.perf_counter() - start
            status = source.process.wait()
            report(
                f"drain of {scale.num_streams} streams: exit {status} after"
                f" {time.perf_counter() - start:.2f} s; the last had moved after {moved:.2f} s"
            )
            streams[-1].wait_for_tokens(8)
        size = cluster.router.metric("baton_handoff_bytes_total")
        report(
            f"  {cluster.handoffs(result='moved')} moved with {size / 2**20:.0f} MiB,"
            f" {cluster.handoffs(result='failed')} failed, {cluster.failovers()} failovers;"
            f" {prefill_tokens(destination)} tokens computed again; {describe_gaps(streams, start)}"
        )


def measure_host_tier(scale: Scale) -> None:
    """The cache holds one prompt, so each evicts the one before. The fastest computation counts."""
    capacity = scale.long_prompt + BLOCK_SIZE
    flags = ("--swap-space", scale.swap_space, "--kv-cache-tokens", capacity)
    requests = [greedy(random_tokens(scale.long_prompt, seed), 1) for seed in range(3)]
    with start_cluster([scale.worker(*flags, context=capacity)]) as cluster:
        computed, restored = (
            [complete(cluster.router, request).time_to_first_token for request in requests]
            for _ in range(2)
        )
        cluster.wait_until_all_is_free()
        num_restored = blocks(cluster.workers[0], "restored") * BLOCK_SIZE
        report(
            f"host tier, time to first token: computed {', '.join(map(ms, computed))};"
            f" restored {', '.join(map(ms, restored))} ({num_restored // len(requests)} tokens"
            f" each); {min(computed) / statistics.median(restored):.2f} times faster"
        )


def check_determinism(scale: Scale) -> None:
    flags = ("--deterministic", "--max-num-seqs", scale.num_streams)
    request = sampled(random_tokens(scale.stream_prompt, seed=0), 64)
    others = [
        greedy(
            random_tokens(scale.stream_prompt * seed // scale.num_streams, seed), scale.max_output
        )
        for seed in range(1, scale.num_streams)
    ]
    differences = []

    def compare(case: str, choice: Choice, expected: Choice) -> None:
        try:
            assert_same_tokens(choice, expected)
            report(f"deterministic, {case}: the same {len(choice.token_ids)} tokens and logprobs")
        except AssertionError as error:
            report(f"deterministic, {case}: DIFFERENT: {error}")
            differences.append(case)

    with start_cluster([scale.worker(*flags), scale.worker(*flags, "--role", "decode")]) as cluster:
        (alone,) = complete(cluster.router, request).choices
        cached = complete(cluster.router, request)
        compare(f"{cached.cached_tokens} tokens from the cache", cached.choices[0], alone)
        with running(cluster.router, others):
            batched = complete(cluster.router, uncached(request))
        compare(f"in a batch of {scale.num_streams}", batched.choices[0], alone)

        endless = request | {"max_tokens": scale.max_output}
        with running(cluster.router, [uncached(endless)]) as (stream,):
            cluster.workers[0].process.terminate()
            cluster.wait_for_handoffs(1)
            assert cluster.handoffs(result="moved") == 1, "the hand-off did not succeed"
            stream.wait_for_tokens(32)
        (moved,) = stream.choices
        again = complete(cluster.router, uncached(request) | {"max_tokens": len(moved.token_ids)})
        compare("on another worker", again.choices[0], alone)
        compare("after a migration", moved, again.choices[0])
    assert not differences, differences


MEASUREMENTS: dict[str, Callable[[Scale], None]] = {
    "migration": measure_migration,
    "drain": measure_drain,
    "host-tier": measure_host_tier,
    "determinism": check_determinism,
}


def run_handoff(scale: Scale, names: Iterable[str] = MEASUREMENTS) -> None:
    """Each measurement has a cluster of its own, and is made even if an earlier one has failed."""
    failed = []
    for name in names:
        try:
            MEASUREMENTS[name](scale)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.cluster", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(MEASUREMENTS)}; by default all")
    parser.add_argument("--small", action="store_true", help="use the CPU and a tiny model")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MEASUREMENTS):
        parser.error(f"there is no measurement called {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        scale = small_scale(Path(folder)) if arguments.small else FULL_SCALE
        run_handoff(scale, arguments.names or MEASUREMENTS)


if __name__ == "__main__":
    main()
