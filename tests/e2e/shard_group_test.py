"""A tensor-parallel group as real processes: how it starts, hands off, fails and ends.

On a GPU all the ranks share one. sharded_parity_test.py checks the numbers that a group computes.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import (
    BLOCK_SIZE,
    LOOPBACK,
    MAX_TAIL_TOKENS,
    Cluster,
    WorkerSpec,
    blocks,
    is_alive,
    prefill_tokens,
    small_worker,
    start_cluster,
    terminate,
    write_random_model,
)
from tests.support.commands import FREE_PORTS, error_of
from tests.support.server import (
    STOP_SECONDS,
    Argument,
    Server,
    baton_binary,
    device,
    serve,
    start,
    wait_until,
)
from tests.support.streams import (
    Stream,
    assert_as_undisturbed,
    assert_same_tokens,
    complete,
    random_tokens,
    running,
    sampled,
    uncached,
)

SHARE_GPU = {"BATON_SHARE_GPU": "1"}
SMALL = ("--max-num-seqs", 4, "--max-num-batched-tokens", 256, "--kv-cache-tokens", 32768)
TIMEOUT = 3
# For a busy machine to run what is due.
SLACK_SECONDS = 5
TOKEN = "the-token"
PROMPT_BLOCKS = 20
PROMPT_TOKENS = PROMPT_BLOCKS * BLOCK_SIZE + 5


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Two ranks hold two of its KV heads and one; of four ranks, two hold the same."""
    folder = tmp_path_factory.mktemp("model")
    return write_random_model(folder, seed=0, heads=6, kv_heads=3, num_layers=2)


def prompt(seed: int) -> list[int]:
    return random_tokens(PROMPT_TOKENS, seed)


def group(model: Path, size: int, *flags: Argument) -> WorkerSpec:
    spec = small_worker(model, *SMALL, "--tensor-parallel-size", size, *flags)
    return dataclasses.replace(spec, env=SHARE_GPU)


class Ranks:
    """The processes of one host's ranks, and the shared memory files that they have open."""

    def __init__(self, first_pid: int) -> None:
        first = psutil.Process(first_pid)
        self.processes = [first, *first.children()]
        maps = (mapping for process in self.processes for mapping in process.memory_maps())
        self._files = {Path(m.path) for m in maps if m.path.startswith("/dev/shm/")}

    def wait_until_gone(self, seconds: float, first: int = 0) -> None:
        def runs(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return False

        wait_until(lambda: not any(map(runs, self.processes[first:])), "the ranks' end", seconds)
        assert [file for file in self._files if file.exists()] == []


@pytest.fixture(scope="module")
def pair(model: Path) -> Iterator[Cluster]:
    """A group that tests end and start again, and one that takes its streams."""
    specs = [group(model, 2, "--rank-timeout", TIMEOUT), group(model, 2, "--role", "decode")]
    with start_cluster(specs, "--worker-timeout", TIMEOUT + 1) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("rank", "fault", "message"),
    [
        pytest.param(1, signal.SIGKILL, "The tensor-parallel group ends", id="killed_follower"),
        pytest.param(
            1, signal.SIGSTOP, "rank 1 has not answered within the 3 s", id="frozen_follower"
        ),
        pytest.param(0, signal.SIGKILL, None, id="killed_leader"),
        pytest.param(0, signal.SIGSTOP, "rank 0 has not answered", id="frozen_leader"),
    ],
)
def test_streams_outlive_a_fault_of_any_rank(
    pair: Cluster, rank: int, fault: signal.Signals, message: str | None
) -> None:
    if not is_alive(pair.workers[0]):
        pair.start_workers(0)
    worker, failovers = pair.workers[0], pair.failovers()
    assert pair.status(worker)["device"].startswith("2 x ")
    assert worker.log().count(" graphs ") == (2 if device() == "cuda" else 0)
    ranks = Ranks(worker.process.pid)
    assert len(ranks.processes) == 2

    with running(
        pair.router, [uncached(sampled(prompt(seed), None)) for seed in (0, 1)]
    ) as streams:
        worker.wait_for_metric("baton_worker_num_seqs_running", 2)
        ranks.processes[rank].send_signal(fault)
        deadline = SLACK_SECONDS + (TIMEOUT if fault == signal.SIGSTOP else 0)
        ranks.wait_until_gone(deadline)
        for stream in streams:
            stream.wait_for_tokens(4)

    assert worker.process.wait() == (-signal.SIGKILL if rank == 0 else 1)
    assert message is None or message in worker.log()
    assert pair.failovers() == failovers + 2
    for stream in streams:
        assert_as_undisturbed(pair.router, stream)


def test_a_step_that_is_stuck_in_a_collective_ends_the_group(model: Path) -> None:
    spec = group(model, 2, "--rank-timeout", 600, "--step-timeout", TIMEOUT)
    with start_cluster([spec], "--outage-timeout", 0) as cluster:
        (worker,) = cluster.live_workers()
        ranks = Ranks(worker.process.pid)
        ranks.processes[1].suspend()
        stream = Stream(cluster.router, sampled(prompt(0), 8))
        ranks.wait_until_gone(TIMEOUT + SLACK_SECONDS)
        assert "--step-timeout" in worker.log()
        with pytest.raises(AssertionError, match="error"):
            stream.result()
        assert stream.num_tokens == 0
        wait_until(lambda: cluster.router.http.get("/ready").status_code == 503, "unreadiness")


def test_sigterm_to_any_rank_drains_the_group_with_its_kv(model: Path) -> None:
    with start_cluster([group(model, 2), group(model, 2, "--role", "decode")]) as cluster:
        source, destination = cluster.live_workers()
        ranks = Ranks(source.process.pid)
        with running(cluster.router, [sampled(prompt(seed), None) for seed in range(2)]) as streams:
            ranks.processes[1].terminate()
            assert source.process.wait(STOP_SECONDS) == 0
            for stream in streams:
                stream.wait_for_tokens(4)
        ranks.wait_until_gone(0)
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="drain", result="moved") == cluster.handoffs() == 2
        assert cluster.failovers() == 0
        assert blocks(destination, "received") >= 2 * PROMPT_BLOCKS
        assert prefill_tokens(destination) <= 2 * MAX_TAIL_TOKENS
        for stream in streams:
            assert_as_undisturbed(cluster.router, stream)


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (4, 2)], ids=lambda s: f"{s[0]}_to_{s[1]}")
def test_split_between_sizes_computes_each_prompt_once(model: Path, sizes: tuple[int, int]) -> None:
    specs = [
        group(model, sizes[0], "--role", "prefill"),
        group(model, sizes[1], "--role", "decode"),
    ]
    # Sizes round differently, so the token is forced. Its logprob is the model's own.
    request = sampled(prompt(0), None) | {"logit_bias": {"7": 100}}
    with start_cluster(specs) as cluster:
        prefill, decode = cluster.live_workers()
        with running(cluster.router, [request]) as (stream,):
            cluster.wait_for_handoffs(1)
            decode.wait_for_metric("baton_worker_num_seqs_running", 1)
            stream.wait_for_tokens(8)
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="split", result="moved") == cluster.handoffs() == 1
        assert prefill_tokens(prefill) == PROMPT_TOKENS
        assert blocks(prefill, "sent") == blocks(decode, "received") >= PROMPT_BLOCKS
        assert prefill_tokens(decode) <= MAX_TAIL_TOKENS

        terminate(prefill)
        (moved,) = stream.result()
        again = uncached(request) | {"max_tokens": len(moved.token_ids)}
        (computed,) = complete(cluster.router, again).choices
        tolerance = 1e-3 if device() == "cpu" else 0.03
        assert moved.logprobs == pytest.approx(computed.logprobs, abs=tolerance)


def test_serve_keeps_a_host_tier_sleeps_and_replaces_a_group(model: Path) -> None:
    capacity = (PROMPT_BLOCKS + 1) * BLOCK_SIZE
    flags: tuple[Argument, ...] = (
        *SMALL,
        "--kv-cache-tokens",
        capacity,
        "--swap-space",
        0.1,
        "--deterministic",
    )
    flags += ("--tensor-parallel-size", 2, "--rank-timeout", TIMEOUT)
    with serve(model, *flags, env=SHARE_GPU) as server:
        first, _, again = (complete(server, sampled(prompt(seed), 8)) for seed in (0, 1, 0))
        assert again.choices == first.choices
        assert again.cached_tokens == PROMPT_BLOCKS * BLOCK_SIZE

        parent = psutil.Process(server.process.pid)
        ranks = Ranks(parent.children()[0].pid)
        before = [sum(process.cpu_times()[:2]) for process in ranks.processes]
        time.sleep(1)
        for process, seconds in zip(ranks.processes, before, strict=True):
            assert sum(process.cpu_times()[:2]) - seconds < 0.2

        for rank, fault, seconds in ((0, signal.SIGKILL, 0), (1, signal.SIGSTOP, TIMEOUT)):
            ranks.processes[rank].send_signal(fault)
            ranks.wait_until_gone(seconds + SLACK_SECONDS)
            assert complete(server, sampled(prompt(0), 8)).choices == first.choices
            assert len(parent.children(recursive=True)) == 2
            ranks = Ranks(parent.children()[0].pid)
    ranks.wait_until_gone(0)


def test_a_size_that_cannot_work_is_refused(model: Path) -> None:
    worker = ("worker", model, *FREE_PORTS, "--device", device(), "--tensor-parallel-size")
    assert "the sizes that can are 1 to 6" in error_of(*worker, 7, env=SHARE_GPU)
    assert "multiple of --nnodes 2" in error_of(*worker, 3, "--nnodes", 2, env=SHARE_GPU)
    assert "BATON_SHARE_GPU" in error_of(*worker, 2, env={"BATON_SHARE_GPU": "maybe"})
    # Each rank finds this out for itself, and the first to do so ends the group.
    assert "does not fit" in error_of(*worker, 2, "--kv-cache-tokens", 1 << 30, env=SHARE_GPU)


@pytest.mark.skipif(device() != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("command", ["serve", "worker"])
def test_too_few_gpus_are_refused(model: Path, command: str) -> None:
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0", "BATON_SHARE_GPU": "0"}
    error = error_of(command, model, *FREE_PORTS, "--tensor-parallel-size", 2, env=one_gpu)
    assert "needs 2 GPUs on this host, and found 1" in error


class Hosts:
    """The command lines of a group whose hosts are all this one."""

    def __init__(self, model: Path, size: int, nnodes: int, *flags: Argument) -> None:
        # Bound but not listening, which keeps the port from anyone who asks for a free one.
        reserved = socket.socket()
        weakref.finalize(self, reserved.close)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((LOOPBACK, 0))
        self.port = reserved.getsockname()[1]
        self._model = model
        self._flags = [
            *group(model, size, *flags).flags,
            *("--device", device(), "--nnodes", nnodes, "--master-port", self.port, *FREE_PORTS),
        ]

    def line(
        self, node: int, *flags: Argument, model: Path | None = None, token: str = TOKEN
    ) -> list[Argument]:
        own = ("--node-rank", node, "--worker-token", token, *flags)
        return ["worker", model or self._model, *self._flags, *own]

    def connect(self) -> socket.socket:
        def attempt() -> bool:
            with contextlib.suppress(ConnectionRefusedError):
                connections.append(socket.create_connection((LOOPBACK, self.port)))
            return bool(connections)

        connections: list[socket.socket] = []
        wait_until(attempt, "the master port")
        return connections[0]

    @contextlib.contextmanager
    def launch(self, node: int, log: Path) -> Iterator[subprocess.Popen[bytes]]:
        """Does not wait for it to be ready."""
        command = [str(word) for word in (baton_binary(), *self.line(node))]
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env=os.environ | SHARE_GPU
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def test_hosts_join_only_with_the_token_options_and_model(model: Path, tmp_path: Path) -> None:
    size = 4 if device() == "cpu" else 2
    hosts = Hosts(model, size, 2)
    other_model = write_random_model(tmp_path, seed=1, heads=6, kv_heads=3, num_layers=2)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:

        def start_host(node: int) -> Server:
            return stack.enter_context(start(*hosts.line(node), env=SHARE_GPU))

        starting = pool.submit(start_host, 0)
        try:
            for text in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x08\0\0\0half"):
                stack.enter_context(hosts.connect()).sendall(text)
            error = error_of(*hosts.line(1, token="another"), env=SHARE_GPU)
            assert "its --worker-token is missing or differs" in error
            error = error_of(*hosts.line(1, "--max-num-seqs", 3, model=other_model), env=SHARE_GPU)
            assert "--max-num-seqs is 3 but must be 4" in error
            assert "the digest of the model" in error
        finally:
            second = start_host(1)
        first = starting.result()

        assert second.http.get("/ready").is_success
        router = stack.enter_context(
            start("router", "--worker", first.grpc_target, "--worker-token", TOKEN)
        )
        wait_until(lambda: router.http.get("/ready").is_success, "the router")
        request = sampled(prompt(0), 8)
        with start_cluster([group(model, size)]) as one_host:
            (expected,) = complete(one_host.router, request).choices
        assert_same_tokens(complete(router, request).choices[0], expected)

        all_ranks = [Ranks(host.process.pid) for host in (first, second)]
        started = [process for ranks in all_ranks for process in ranks.processes[1:]]
        assert len(started) == size - 2
        assert not any(TOKEN in process.cmdline() for process in started)
        terminate(second)
        assert first.process.wait(STOP_SECONDS) == 0
        for ranks in all_ranks:
            ranks.wait_until_gone(0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGKILL, "rank 1 has died"), (signal.SIGSTOP, "rank 1 has not answered")],
)
def test_a_fault_at_start_up_ends_the_group(
    model: Path, tmp_path: Path, fault: signal.Signals, message: str
) -> None:
    # The third host never comes, which keeps the others starting.
    hosts = Hosts(model, 3, 3, "--rank-timeout", TIMEOUT)
    log = tmp_path / "first"
    with hosts.launch(0, log) as first, hosts.launch(1, tmp_path / "second") as second:
        wait_until(lambda: "Rank 1 has joined" in log.read_text(), "the second host")
        second.send_signal(fault)
        assert first.wait(TIMEOUT + SLACK_SECONDS) == 1
        assert message in log.read_text()
        second.send_signal(signal.SIGCONT)
        assert second.wait(SLACK_SECONDS) != 0
