"""A cluster under too much load, whose clients leave and stall while its workers die.

BATON_SOAK_SECONDS sets the length. All that is measured is the host's, so workers use the CPU.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.clients import grpc_client, send_and_hold
from tests.support.cluster import Cluster, WorkerSpec, kill, start_cluster, terminate
from tests.support.load_clients import CLIENTS, Call, Ending
from tests.support.server import (
    Server,
    baton_binary,
    raise_open_file_limit,
    wait_until,
    write_dummy_model,
)

SECONDS = float(os.environ.get("BATON_SOAK_SECONDS", 8))
MAX_OVERTIME_SECONDS = 30
NUM_SAMPLES = 80
SECONDS_BETWEEN_FAULTS = min(SECONDS / 5, 10)
RETRY_SECONDS = 0.2

NUM_WORKERS = 2
MAX_SEQUENCES = 8
MAX_QUEUED = 8
# The requests that can be open at once. A worker is given an eighth more than it runs.
CAPACITY = NUM_WORKERS * (MAX_SEQUENCES * 9 // 8) + MAX_QUEUED
WORKER_FLAGS = ("--device", "cpu", "--threads", 1, "--load-format", "dummy")

MEGABYTE = 10**6
# From the second quarter of the run to the last.
MAX_MEMORY_GROWTH = 8 * MEGABYTE
# A peer that has just come or gone has a few.
MAX_WORKER_DESCRIPTOR_GROWTH = 4

# What the router may have recorded. A request can finish before the router sees its client leave.
OUTCOMES = {
    Ending.WHOLE: {"length"},
    Ending.REFUSED: {"rejected"},
    Ending.DROPPED: {"abort"},
    Ending.LEFT_RUNNING: {"abort", "length"},
    Ending.LEFT_UNANSWERED: {"abort", "length", "rejected"},
}

NUM_OPEN_STREAMS = 5000
MAX_ROUTER_MEMORY = 500 * MEGABYTE


@contextlib.contextmanager
def slowed(cluster: Cluster) -> Iterator[None]:
    """Workers run for a twentieth of the time, so that overloading them leaves the host idle."""
    done = threading.Event()

    def alternate() -> None:
        while not done.is_set():
            for number, seconds in ((signal.SIGSTOP, 0.095), (signal.SIGCONT, 0.005)):
                for worker in list(cluster.workers.values()):
                    worker.process.send_signal(number)
                time.sleep(seconds)

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Soak:
    """Worker 0 lives throughout, so that a leak has time to show. Worker 1 keeps being replaced."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.endings: dict[str, Ending] = {}  # By request id.
        self.num_faults = 0
        self.memory: dict[str, list[int]] = collections.defaultdict(list)
        self.descriptors: dict[str, list[int]] = collections.defaultdict(list)
        self._deadline = time.monotonic() + SECONDS

    async def run(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * CAPACITY + 1))
        clients = (self._keep_calling(index) for index in range(2 * CAPACITY))
        await asyncio.gather(self._keep_ending_workers(), self._keep_measuring(), *clients)

    def _has_had_enough_calls(self) -> bool:
        """On a busy host, a short run may need longer to see the rarest ending."""
        overtime = time.monotonic() - self._deadline
        return overtime > MAX_OVERTIME_SECONDS or (
            overtime > 0 and set(self.endings.values()) == set(Ending)
        )

    async def _keep_calling(self, index: int) -> None:
        rng = random.Random(index)
        for number in itertools.count():
            if self._has_had_enough_calls():
                return
            call = Call.draw(self.cluster.router, f"{index}-{number}", rng)
            (client,) = rng.choices(list(CLIENTS), list(CLIENTS.values()))
            self.endings[call.id] = await asyncio.wait_for(client(call), 120)
            if self.endings[call.id] == Ending.REFUSED:
                await asyncio.sleep(rng.uniform(0, 2 * RETRY_SECONDS))

    async def _keep_ending_workers(self) -> None:
        # A kill comes first, since one drain can take all of a short run.
        for end in itertools.cycle((kill, terminate, kill)):
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS)
            await asyncio.to_thread(end, self.cluster.workers[1])
            await asyncio.to_thread(self.cluster.wait_for_workers, NUM_WORKERS - 1)
            await asyncio.to_thread(self.cluster.start_workers, 1)
            self.num_faults += 1
            if time.monotonic() + SECONDS_BETWEEN_FAULTS > self._deadline:
                return

    async def _keep_measuring(self) -> None:
        servers = {"router": self.cluster.router, "worker": self.cluster.workers[0]}
        while time.monotonic() < self._deadline:
            for name, server in servers.items():
                process = psutil.Process(server.process.pid)
                self.memory[name].append(process.memory_info().rss)
                self.descriptors[name].append(process.num_fds())
            await asyncio.sleep(SECONDS / NUM_SAMPLES)


def quarters(samples: list[int]) -> list[float]:
    """The median of each."""
    cuts = [len(samples) * index // 4 for index in range(5)]
    return [statistics.median(samples[begin:end]) for begin, end in itertools.pairwise(cuts)]


def logged_outcomes(router: Server) -> list[tuple[str, str]]:
    """Each request's id and outcome."""
    lines = (json.loads(line) for line in router.log().splitlines() if "Request ended" in line)
    return [(line["request_id"], line["outcome"]) for line in lines]


def check_outcomes(router: Server, endings: dict[str, Ending]) -> collections.Counter[str]:
    """The clients, the log and the counters must agree. Returns the counts."""
    wait_until(lambda: router.log().count("Request ended") >= len(endings), "every outcome")
    logged = logged_outcomes(router)
    assert sorted(id for id, _ in logged) == sorted(endings)
    assert [(id, end) for id, end in logged if end not in OUTCOMES[endings[id]]] == []
    counts = collections.Counter(outcome for _, outcome in logged)
    assert router.metric("baton_request_rejected_total") == counts["rejected"]
    for reason in ("stop", "length", "abort", "error"):
        assert (
            router.metric("baton_request_success_total", finished_reason=reason) == counts[reason]
        )
    return counts


def skip_if_sanitized(reason: str) -> None:
    if b"__asan_init" in baton_binary().read_bytes():
        pytest.skip(f"built with AddressSanitizer: {reason}")


@pytest.mark.timeout(SECONDS + 600)
def test_overload_with_faults_loses_and_leaks_nothing(dummy_model: Path) -> None:
    sizes = ("--max-num-seqs", MAX_SEQUENCES, "--kv-cache-tokens", 512, "--handoff-buffer-mb", 1)
    specs = NUM_WORKERS * [WorkerSpec(dummy_model, (*WORKER_FLAGS, *sizes))]
    limits = ("--max-queued-requests", MAX_QUEUED, "--max-stream-buffer-bytes", 16384)
    with start_cluster(specs, *limits, "--worker-timeout", 60, "--log-format", "json") as cluster:
        router = psutil.Process(cluster.router.process.pid)
        grpc_client(cluster.router).call("ListModels", {})
        idle_descriptors = router.num_fds()
        soak = Soak(cluster)
        with slowed(cluster):
            asyncio.run(soak.run())

        cluster.wait_until_all_is_free()
        outcomes = check_outcomes(cluster.router, soak.endings)
        endings = collections.Counter(ending.name for ending in soak.endings.values())
        preemptions = cluster.workers[0].metric("baton_num_preemptions_total")
        memory = {name: quarters(samples) for name, samples in soak.memory.items()}
        descriptors = {name: quarters(samples) for name, samples in soak.descriptors.items()}
        print(
            f"clients saw {dict(endings)}, and the router {dict(outcomes)}",
            f"{soak.num_faults} workers ended, {cluster.failovers()} failovers,"
            f" {cluster.handoffs(result='moved')} hand-offs, {preemptions:.0f} preemptions",
            f"by quarter, resident bytes {memory} and descriptors {descriptors}",
            f"the idle router had {idle_descriptors} descriptors, and has {router.num_fds()}",
            sep="\n",
        )

        _, early, _, late = descriptors["worker"]
        assert late - early <= MAX_WORKER_DESCRIPTOR_GROWTH
        wait_until(lambda: router.num_fds() <= idle_descriptors, "the router to close descriptors")

        skip_if_sanitized("it holds freed memory, and is too slow to overflow a client's buffer")
        assert set(soak.endings.values()) == set(Ending)
        assert min(outcomes["abort"], cluster.failovers(), preemptions) > 0
        for name, (_, early, _, late) in memory.items():
            assert late - early <= MAX_MEMORY_GROWTH, name


def peak_memory(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def test_open_streams_cost_the_router_little(tmp_path: Path) -> None:
    """Each has a prompt of 1,000 tokens, and is being generated."""
    skip_if_sanitized("it pads every allocation")
    raise_open_file_limit()
    model = write_dummy_model(tmp_path, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    sizes = ("--max-num-seqs", NUM_OPEN_STREAMS, "--kv-cache-tokens", 64 * NUM_OPEN_STREAMS)
    # The prompts differ only in their last block, so a few such steps start them all.
    spec = WorkerSpec(model, (*WORKER_FLAGS, *sizes, "--max-num-batched-tokens", 32768))
    flags = ("--max-queued-requests", NUM_OPEN_STREAMS, "--worker-timeout", 600)
    request = {"max_tokens": 1000, "ignore_eos": True, "stream": True}
    with start_cluster([spec], *flags) as cluster:
        router, worker = cluster.router, cluster.workers[0].process
        idle = peak_memory(router)
        with contextlib.ExitStack() as held:
            # Otherwise the first streams might end before the last have begun.
            worker.send_signal(signal.SIGSTOP)
            connections = [
                held.enter_context(
                    send_and_hold(router, "/v1/completions", prompt=f"{index:1000}", **request)
                )
                for index in range(NUM_OPEN_STREAMS)
            ]
            router.wait_for_metric("baton_num_requests_waiting", NUM_OPEN_STREAMS)
            worker.send_signal(signal.SIGCONT)
            for connection in connections:
                assert b" 200 " in connection.recv(1024)
            router.wait_for_metric("baton_num_requests_running", NUM_OPEN_STREAMS)
            peak = peak_memory(router)
        print(f"the router held {idle / MEGABYTE:.0f} MB, and at most {peak / MEGABYTE:.0f} MB")
        assert peak <= MAX_ROUTER_MEMORY
        cluster.wait_until_all_is_free()
        aborts = router.metric("baton_request_success_total", finished_reason="abort")
        assert aborts == NUM_OPEN_STREAMS
