"""Routers and workers as processes: supervision, signals, health and idling."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest

from tests.support.commands import DUMMY_FLAGS, FREE_PORTS
from tests.support.server import Server, baton_binary, serve, start, wait_until, write_dummy_model

LONG_CONTEXT = 1 << 17
# With the model below, far more work than any test waits for.
LONG_FLAGS = (*DUMMY_FLAGS, "--kv-cache-tokens", LONG_CONTEXT)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_dummy_model(tmp_path_factory.mktemp("long"), max_position_embeddings=LONG_CONTEXT)


def workers_of(server: Server) -> list[psutil.Process]:
    return list(psutil.Process(server.process.pid).children())


def has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def complete(server: Server) -> str:
    request = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
    reply = server.http.post("/v1/completions", json=request).raise_for_status()
    return str(reply.json()["choices"][0]["text"])


@contextlib.contextmanager
def running_stream(server: Server) -> Iterator[Iterator[str]]:
    """The further events of a stream that has begun, and that does not end by itself."""
    request = {"prompt": "Hello", "max_tokens": LONG_CONTEXT, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        lines = response.raise_for_status().iter_lines()
        events = (line.removeprefix("data: ") for line in lines if line)
        next(events)
        yield events


def assert_ends_with_error(events: Iterator[str]) -> None:
    *deltas, last = (json.loads(event) for event in events if event != "[DONE]")
    assert last["error"]["message"]
    assert all(delta["choices"][0]["finish_reason"] is None for delta in deltas)


def grpc_is_serving(server: Server) -> bool:
    grpcurl = Path(sys.executable).with_name("grpcurl")
    command = [str(grpcurl), "-plaintext", server.grpc_target, "grpc.health.v1.Health/Check"]
    return bool(json.loads(subprocess.check_output(command))["status"] == "SERVING")


def test_router_shares_load_and_follows_its_workers(long_model: Path) -> None:
    worker = ("worker", long_model, *LONG_FLAGS, "--device", "cpu")
    with (
        start(*worker) as first,
        start(*worker) as second,
        start(
            "router", env={"BATON_WORKER": f"{first.grpc_target}, {second.grpc_target}"}
        ) as router,
    ):
        wait_until(lambda: router.http.get("/ready").is_success, "the router to be ready")
        router.wait_for_metric("baton_num_workers", 2)
        for server in (first, router):
            assert server.http.get("/ready").status_code == 200
            assert grpc_is_serving(server)
        with running_stream(router), running_stream(router):
            first.wait_for_metric("baton_worker_num_seqs_running", 1)
            second.wait_for_metric("baton_worker_num_seqs_running", 1)

        for server in (first, second):
            expected = complete(router)
            server.process.terminate()
            assert server.process.wait() == 0
            router.wait_for_metric("baton_num_workers", int(server is first))
        wait_until(lambda: router.http.get("/ready").status_code == 503, "the router to be unready")
        assert not grpc_is_serving(router)
        assert router.http.get("/health").status_code == 200

        with start(*worker, "--grpc-port", first.grpc_target.split(":")[1]):
            wait_until(lambda: router.http.get("/ready").is_success, "the worker to be found")
            assert complete(router) == expected


def test_worker_frees_the_sequences_of_a_dead_router(long_model: Path) -> None:
    with (
        start("worker", long_model, *LONG_FLAGS, "--device", "cpu") as worker,
        start("router", "--worker", worker.grpc_target) as router,
    ):
        wait_until(lambda: router.http.get("/ready").is_success, "the router to be ready")
        with running_stream(router):
            router.process.kill()
            worker.wait_for_metric("baton_kv_cache_usage_perc", 0)
        assert worker.metric("baton_worker_generation_tokens_total") < LONG_CONTEXT / 2


def test_killed_worker_fails_its_stream_and_is_replaced(long_model: Path) -> None:
    with serve(long_model, *LONG_FLAGS) as server:
        expected = complete(server)
        for delay in ("250ms", "500ms"):
            (worker,) = workers_of(server)
            with running_stream(server) as events:
                worker.kill()
                assert_ends_with_error(events)
            wait_until(lambda d=delay: f"SIGKILL; restarting it in {d}" in server.log(), "the log")
            wait_until(lambda: server.http.get("/ready").is_success, "a new worker")
            assert complete(server) == expected
        assert server.metric("baton_request_success_total", finished_reason="error") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_everything_cleanly(long_model: Path, number: signal.Signals) -> None:
    with serve(long_model, *LONG_FLAGS, "--workers", 2) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        with running_stream(server) as events:
            server.process.send_signal(number)
            assert_ends_with_error(events)
        assert server.process.wait() == 0
        assert not any(worker.is_running() for worker in workers)
        assert not [line for line in server.log().splitlines() if line[0] in "WEF"]


def test_workers_die_with_a_killed_parent(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS, "--workers", 2) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        server.process.kill()
        wait_until(lambda: all(map(has_ended, workers)), "the workers to end", seconds=10)


def test_signal_during_start_up(dummy_model: Path, tmp_path: Path) -> None:
    # Reading a pipe holds the start-up at a known point.
    pipe = tmp_path / "template"
    os.mkfifo(pipe)
    command = [baton_binary(), "serve", dummy_model, *FREE_PORTS, "--chat-template", pipe]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, pipe.open("w"):
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == b""
        assert process.returncode == 0


def test_serve_prints_one_line_and_logs_no_prompt(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS) as server:
        complete(server)
        output = server.log_path.with_name("stdout").read_text()
        assert (
            output
            == f"Baton is serving {dummy_model} at {server.url} (gRPC {server.grpc_target})\n"
        )
        assert "Hello" not in server.log()


def test_workers_are_private_and_idle_processes_sleep(dummy_model: Path) -> None:
    seconds = 5
    with serve(dummy_model, *DUMMY_FLAGS, "--threads", 2) as server:
        complete(server)
        router, (worker,) = psutil.Process(server.process.pid), workers_of(server)
        ports = [c.laddr for c in worker.net_connections() if c.status == psutil.CONN_LISTEN]
        assert [port.ip.removeprefix("::ffff:") for port in ports] == ["127.0.0.1"] * 2

        time.sleep(0.5)
        before = {process: sum(process.cpu_times()[:2]) for process in (router, worker)}
        time.sleep(seconds)
        for process, used in before.items():
            assert sum(process.cpu_times()[:2]) - used < 0.01 * seconds
