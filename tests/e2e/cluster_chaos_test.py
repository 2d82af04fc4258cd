"""Streams of a real model stay the same, byte for byte, while their workers die, freeze and drain.

BATON_CHAOS_ROUNDS sets the number of rounds, and BATON_CHAOS_SEED their order and their timing.
"""

import collections
import contextlib
import os
import random
import signal
import time
from dataclasses import dataclass

import httpx
import pytest

from tests.support.cluster import Cluster, is_alive, kill, paused, small_worker, start_cluster
from tests.support.server import CHAT_MODEL, STOP_SECONDS, Server, device, find_model, wait_until
from tests.support.streams import Choice, Json, Stream

NUM_STREAMS = 32
NUM_WORKERS = 3
# Enough for a fault to arrive before the streams end.
OUTPUT_TOKENS = 12 if device() == "cpu" else 256
TIMEOUT_SECONDS = 2
# A round whose fault came too late to hit anything is checked like any other, and then repeated.
MAX_ATTEMPTS = 12

SHORT_PROMPTS = ["Once upon a time", "def fibonacci(n):", "1, 2, 3, 4,", "日本の", "Rain 🌧 falls"]
# These fill KV blocks at once, so that there is something to transfer.
LONG_PROMPT = (
    "Runner {} took the baton at the last bend, with the crowd on its feet and the other teams a"
    " few steps behind, and thought of all the cold mornings on the track. Then"
)
SAMPLERS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.9, "logprobs": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "logprobs": 0},
    {"temperature": 1.2, "top_k": 40, "frequency_penalty": 1, "presence_penalty": 0.5},
    {"temperature": 0.8, "top_p": 0.9, "stop": ["e ", "s,", "\n\n"], "ignore_eos": False},
    {"temperature": 1, "min_p": 0.05, "logit_bias": {"260": -5}},
    {"temperature": 1, "n": 2, "logprobs": 1},
]


def make_request(index: int) -> Json:
    short_prompt = SHORT_PROMPTS[index % len(SHORT_PROMPTS)]
    return {
        "prompt": LONG_PROMPT.format(index) if index % 4 == 0 else short_prompt,
        "max_tokens": OUTPUT_TOKENS + index % 5,
        "ignore_eos": True,
        "seed": index,
        **SAMPLERS[index % len(SAMPLERS)],
    }


def start_streams(cluster: Cluster, salt: str) -> list[Stream]:
    """With a new salt, no worker has a block of them yet."""
    requests = (make_request(index) | {"cache_salt": salt} for index in range(NUM_STREAMS))
    return [Stream(cluster.router, request) for request in requests]


@dataclass(frozen=True)
class Fault:
    number: signal.Signals
    # If set, a worker is drained, and the signal goes to this end of one of its hand-offs.
    end: str | None = None

    def __str__(self) -> str:
        return f"{self.number.name} to the {self.end or 'worker'}"

    def count_hits(self, cluster: Cluster) -> int:
        """A counter that rises only if the fault has met what it was meant for."""
        if self == Fault(signal.SIGSTOP, "destination"):
            # The source decodes on, and may finish before the router gives up.
            return cluster.handoffs(result="failed") + cluster.handoffs(result="abandoned")
        if self.end:
            return cluster.handoffs(result="failed")
        if self.number == signal.SIGTERM:
            return cluster.handoffs(kind="drain", result="moved")
        return cluster.failovers()


FAULTS = [
    Fault(signal.SIGKILL),
    Fault(signal.SIGSTOP),
    Fault(signal.SIGTERM),
    Fault(signal.SIGKILL, "source"),
    Fault(signal.SIGKILL, "destination"),
    Fault(signal.SIGSTOP, "source"),
    Fault(signal.SIGSTOP, "destination"),
]
NUM_ROUNDS = int(os.environ.get("BATON_CHAOS_ROUNDS", len(FAULTS)))
SEED = int(os.environ.get("BATON_CHAOS_SEED", 0))

# Those that each worker was sent in a round.
Signals = dict[Server, set[signal.Signals]]


def first_with(gauge: str, workers: list[Server], seconds: float) -> Server | None:
    """The first worker whose gauge is seen above zero within the time."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for worker in workers:
            # One that drains may leave at any moment.
            with contextlib.suppress(httpx.TransportError):
                if worker.metric(gauge) > 0:
                    return worker
        time.sleep(0.002)
    return None


def drain_into_a_transfer(source: Server, peers: list[Server]) -> Server | None:
    """Sends SIGTERM, and returns a peer that has just asked the source for blocks.

    A transfer is over in milliseconds, so the two ends take turns to run until it has begun.
    """
    patience = TIMEOUT_SECONDS / 4
    with contextlib.ExitStack() as source_pause:
        with paused(*peers):
            source.process.terminate()
            first_with("baton_worker_draining", [source], patience)
            time.sleep(0.02)  # For its report to leave.
            source_pause.enter_context(paused(source))
        return first_with("baton_worker_num_handoffs", peers, patience)


def inject(fault: Fault, cluster: Cluster, streams: list[Stream], rng: random.Random) -> Signals:
    """Disturbs a worker that has streams."""
    workers = rng.sample(cluster.live_workers(), NUM_WORKERS)
    # From while some prompts are still being computed, to well into the outputs. A worker cannot
    # hand off what has no token yet.
    most = NUM_STREAMS * OUTPUT_TOKENS // 3
    num_tokens = rng.randint(most // 2 if fault.end else 1, most)
    wait_until(
        lambda: (
            sum(stream.num_tokens for stream in streams) >= num_tokens
            or all(stream.has_ended for stream in streams)
        ),
        "tokens",
    )
    sent: Signals = collections.defaultdict(set)
    victim = first_with("baton_worker_num_seqs_running", workers, TIMEOUT_SECONDS)
    if victim and fault.end:
        sent[victim].add(signal.SIGTERM)
        destination = drain_into_a_transfer(victim, [w for w in workers if w is not victim])
        victim = destination and (victim if fault.end == "source" else destination)
        # Anywhere from the request to the chunks.
        time.sleep(rng.uniform(0, 0.003))
    if victim:
        victim.process.send_signal(fault.number)
        sent[victim].add(fault.number)
    return sent


def recover(cluster: Cluster, sent: Signals, rng: random.Random) -> None:
    """Checks how the workers end, and that nothing is left held. Then replaces those that ended."""
    for worker in cluster.workers.values():
        signals = sent[worker]
        if signal.SIGKILL in signals or (signal.SIGSTOP in signals and rng.random() < 0.5):
            kill(worker)
            continue
        # A frozen one wakes up with sequences and transfers that have long gone elsewhere.
        worker.process.send_signal(signal.SIGCONT)
        if signal.SIGTERM in signals:
            assert worker.process.wait(STOP_SECONDS) == 0
        else:
            assert is_alive(worker), "a worker has died by itself"
    cluster.wait_until_all_is_free()
    cluster.start_workers(*(i for i, worker in cluster.workers.items() if not is_alive(worker)))


def run_round(
    fault: Fault, cluster: Cluster, expected: list[list[Choice]], rng: random.Random
) -> bool:
    """Returns whether the fault hit."""
    hits = fault.count_hits(cluster)
    streams = start_streams(cluster, salt=str(rng.getrandbits(64)))
    sent = inject(fault, cluster, streams, rng)
    for stream, choices in zip(streams, expected, strict=True):
        assert stream.result() == choices, stream.request
    recover(cluster, sent, rng)
    was_sent = any(fault.number in signals for signals in sent.values())
    return was_sent and fault.count_hits(cluster) > hits


@pytest.mark.timeout(600 + 30 * NUM_ROUNDS)
def test_streams_survive_their_workers() -> None:
    rng = random.Random(SEED)
    faults = [FAULTS[index % len(FAULTS)] for index in range(NUM_ROUNDS)]
    rng.shuffle(faults)
    worker = small_worker(
        find_model(CHAT_MODEL),
        *("--max-model-len", 512, "--handoff-timeout", TIMEOUT_SECONDS),
        kv_cache_tokens=48 * (OUTPUT_TOKENS + 64),
    )
    with start_cluster([worker] * NUM_WORKERS, "--worker-timeout", TIMEOUT_SECONDS) as cluster:
        expected = [stream.result() for stream in start_streams(cluster, salt="undisturbed")]
        assert cluster.failovers() == cluster.handoffs() == 0
        assert any(choice.stop_reason for choices in expected for choice in choices)

        attempts: collections.Counter[str] = collections.Counter()
        for number, fault in enumerate(faults):
            for _ in range(MAX_ATTEMPTS):
                print(f"round {number + 1}: {fault}")
                attempts[str(fault)] += 1
                if run_round(fault, cluster, expected, rng):
                    break
            else:
                pytest.fail(f"{fault} hit nothing in {MAX_ATTEMPTS} attempts")

        assert cluster.router.metric("baton_request_success_total", finished_reason="error") == 0
        print(
            f"{NUM_ROUNDS} rounds hit, of {dict(attempts)}: {cluster.failovers()} failovers,"
            f" {cluster.handoffs(result='moved')} hand-offs moved"
            f" and {cluster.handoffs(result='failed')} failed"
        )
