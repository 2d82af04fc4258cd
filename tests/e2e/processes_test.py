"""Routers and workers as processes: membership, supervision, signals, drain, health, idling."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import pytest

from tests.support.clients import post
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of, output_of
from tests.support.server import (
    Argument,
    Server,
    baton_binary,
    serve,
    start,
    wait_until,
    write_dummy_model,
)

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
def running_stream(server: Server, **fields: object) -> Iterator[Iterator[str]]:
    """The further events of a stream that has begun. By default it does not end by itself."""
    request = {"prompt": "Hello", "max_tokens": LONG_CONTEXT, "ignore_eos": True, "stream": True}
    request |= fields
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        lines = response.raise_for_status().iter_lines()
        events = (line.removeprefix("data: ") for line in lines if line)
        next(events)
        yield events


def assert_ends_with_error(events: Iterator[str]) -> None:
    *deltas, last = (json.loads(event) for event in events if event != "[DONE]")
    assert last["error"]["message"]
    assert all(delta["choices"][0]["finish_reason"] is None for delta in deltas)


def assert_goes_on(server: Server, events: Iterator[str]) -> None:
    """The server makes further tokens, and the stream has delivered no error by then."""
    tokens = server.metric("baton_generation_tokens_total")
    while server.metric("baton_generation_tokens_total") < tokens + 10:
        assert "error" not in json.loads(next(events))
    assert server.metric("baton_request_success_total", finished_reason="error") == 0


def status_of(server: Server) -> list[dict[str, Any]]:
    text = output_of("status", "--json", "--target", server.grpc_target)
    return list(json.loads(text)["workers"])


def start_worker(model: Path, *flags: Argument) -> contextlib.AbstractContextManager[Server]:
    return start("worker", model, *LONG_FLAGS, "--device", "cpu", *flags)


@contextlib.contextmanager
def start_router(*workers: Server, flags: tuple[Argument, ...] = ()) -> Iterator[Server]:
    with start("router", "--worker", *(worker.grpc_target for worker in workers), *flags) as router:
        wait_until(lambda: len(status_of(router)) == len(workers), "the workers to attach")
        yield router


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


def test_status_shows_roles_load_cache_and_transport(long_model: Path) -> None:
    flags = ("--roles", "prefill,decode", "--served-model-name", "tiny", "--swap-space", 0.01)
    with serve(long_model, *LONG_FLAGS, *flags, "--deterministic") as server:
        with running_stream(server, prompt="a" * 200):

            def load() -> dict[str, int]:
                return {worker["role"]: worker["num_running"] for worker in status_of(server)}

            wait_until(lambda: load() == {"prefill": 0, "decode": 1}, "the hand-off")
            workers = {worker["role"]: worker for worker in status_of(server)}
            table = output_of("status", "--target", server.grpc_target).splitlines()
        for worker in workers.values():
            assert (worker["model"], worker["state"]) == ("tiny", "serving")
            assert worker["deterministic"]
            assert worker["num_blocks"] * worker["block_size"] == LONG_CONTEXT
            assert worker["num_cached_blocks"] >= 200 // worker["block_size"]
            assert worker["num_host_blocks"] > 0
        decode = workers["decode"]
        assert decode["num_used_blocks"] > 0
        assert decode["transport"]
        (row,) = (line.split() for line in table if decode["id"] in line)
        assert row[:5] == [decode["address"], "tiny", "decode", "serving", "1/64"]
        assert decode["transport"] in row
        assert server.metric("baton_handoffs_total", kind="split", result="moved") == 1
        assert server.metric("baton_handoff_bytes_total") > 0


def test_drain_moves_a_stream_and_the_worker_exits(long_model: Path) -> None:
    with (
        start_worker(long_model) as first,
        start_worker(long_model) as second,
        start_router(first, second) as router,
        running_stream(router, prompt="a" * 200) as events,
    ):
        target = ("--target", router.grpc_target)
        assert "nobody" in error_of("drain", "nobody", *target)
        (busy,) = (worker for worker in status_of(router) if worker["num_running"])
        source, destination = (first, second)[:: 1 if busy["address"] == first.grpc_target else -1]

        assert busy["id"] in output_of("drain", busy["address"], *target)
        assert source.process.wait() == 0
        assert_goes_on(router, events)
        assert destination.metric("baton_kv_blocks_received_total") >= 200 // busy["block_size"]
        assert router.metric("baton_failovers_total") == 0
        assert [worker["address"] for worker in status_of(router)] == [destination.grpc_target]


def test_last_worker_on_sigterm_is_unready_and_leaves_at_its_deadline(long_model: Path) -> None:
    with (
        start_worker(long_model, "--drain-timeout", 1) as worker,
        start_router(worker) as router,
        running_stream(router) as events,
    ):
        signalled = time.monotonic()
        worker.process.terminate()
        wait_until(lambda: worker.http.get("/ready").status_code == 503, "the worker to be unready")
        assert worker.process.wait() == 0
        assert time.monotonic() - signalled >= 1
        with start_worker(long_model, "--grpc-port", worker.grpc_target.split(":")[1]):
            assert_goes_on(router, events)


def test_worker_without_a_router_exits_at_once(long_model: Path) -> None:
    with start_worker(long_model) as worker:
        worker.process.terminate()
        assert worker.process.wait(timeout=10) == 0


def test_requests_wait_for_a_worker_and_then_fail(long_model: Path) -> None:
    with (
        start_worker(long_model) as worker,
        start_router(worker, flags=("--outage-timeout", 1)) as router,
        running_stream(router) as events,
    ):
        killed = time.monotonic()
        worker.process.kill()
        assert_ends_with_error(events)
        assert time.monotonic() - killed >= 1
        assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_frozen_worker_is_dropped_and_rejoins_clean(long_model: Path) -> None:
    with (
        start_worker(long_model) as worker,
        start_router(worker, flags=("--worker-timeout", 1, "--no-failover")) as router,
    ):
        expected = complete(router)
        process = psutil.Process(worker.process.pid)
        try:
            with running_stream(router) as events:
                process.suspend()
                assert_ends_with_error(events)
            process.resume()
            router.wait_for_metric("baton_num_workers", 1)
            worker.wait_for_metric("baton_kv_cache_usage_perc", 0)
            assert complete(router) == expected

            process.suspend()
            router.process.terminate()
            assert router.process.wait(timeout=10) == 0
        finally:
            process.resume()


def test_dns_name_and_address_of_one_worker_attach_it_once(long_model: Path) -> None:
    with start_worker(long_model) as worker:
        port = worker.grpc_target.split(":")[1]
        with start("router", "--worker", f"dns:///localhost:{port}") as router:
            wait_until(lambda: router.http.get("/ready").is_success, "the router to be ready")
            assert [found["address"] for found in status_of(router)] == [worker.grpc_target]
        with start("router", "--worker", f"dns:///localhost:{port},localhost:{port}") as router:
            wait_until(lambda: "another address" in router.log(), "the second link to yield")
            wait_until(lambda: router.http.get("/ready").is_success, "the router to be ready")
            assert len(status_of(router)) == 1


def test_one_router_serves_several_models(long_model: Path) -> None:
    with (
        start_worker(long_model, "--served-model-name", "a") as a,
        start_worker(long_model, "--served-model-name", "b") as b,
        start_router(a, b) as router,
    ):
        assert [model["id"] for model in router.http.get("/v1/models").json()["data"]] == ["a", "b"]
        for name, tokens in (("a", 3), ("b", 5)):
            post(router, "/v1/completions", model=name, prompt="x", max_tokens=tokens)
        a.wait_for_metric("baton_worker_generation_tokens_total", 3)
        b.wait_for_metric("baton_worker_generation_tokens_total", 5)
        assert router.http.post("/v1/completions", json={"prompt": "x"}).status_code == 400


def test_another_router_finds_the_workers_and_their_caches(long_model: Path) -> None:
    # Too short to be worth a fetch, so only the right worker has it.
    prompts = [letter * 100 for letter in "abcd"]

    def cached_tokens(router: Server, prompt: str) -> int:
        usage = post(router, "/v1/completions", prompt=prompt, max_tokens=1)["usage"]
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    with start_worker(long_model) as first, start_worker(long_model) as second:
        with start_router(first, second, flags=("--routing", "round-robin")) as old:
            assert [cached_tokens(old, prompt) for prompt in prompts] == [0] * 4
            with start_router(first, second) as beside:
                assert [worker["num_cached_blocks"] for worker in status_of(beside)] == [12, 12]
            old.process.kill()
        with start_router(first, second) as new:
            assert [cached_tokens(new, prompts[i]) for i in (3, 1, 0, 2)] == [96] * 4


def test_lower_priority_values_go_first(long_model: Path) -> None:
    with serve(long_model, *LONG_FLAGS, "--max-num-seqs", 1) as server:
        finished: list[int] = []

        def request(priority: int) -> None:
            post(server, "/v1/completions", prompt="a", max_tokens=300, priority=priority, user="u")
            finished.append(priority)

        with ThreadPoolExecutor() as pool, running_stream(server, priority=-10):
            for count, priority in enumerate((5, -1, 0), start=1):
                pool.submit(request, priority)
                server.wait_for_metric("baton_num_requests_waiting", count)
        assert finished == [-1, 0, 5]


def test_serve_replaces_a_killed_a_frozen_and_a_drained_worker(long_model: Path) -> None:
    with serve(long_model, *LONG_FLAGS, "--worker-timeout", 2) as server:
        expected = complete(server)
        for fault, log in (
            (signal.SIGKILL, "SIGKILL; restarting it in 250ms"),
            (signal.SIGSTOP, "SIGKILL; restarting it in 500ms"),
        ):
            (worker,) = workers_of(server)
            with running_stream(server) as events:
                worker.send_signal(fault)
                wait_until(lambda line=log: line in server.log(), "the log")
                assert_goes_on(server, events)
            assert not worker.is_running()
        assert server.metric("baton_failovers_total") == 2

        (drained,) = status_of(server)
        output_of("drain", drained["id"], "--target", server.grpc_target)
        wait_until(lambda: status_of(server), "a new worker")
        assert status_of(server)[0]["id"] != drained["id"]
        assert complete(server) == expected


@pytest.mark.parametrize("command", ["router", "serve"])
def test_sigterm_lets_streams_finish(long_model: Path, command: str) -> None:
    with contextlib.ExitStack() as stack:
        if command == "serve":
            server = stack.enter_context(serve(long_model, *LONG_FLAGS))
            (worker,) = workers_of(server)
        else:
            backend = stack.enter_context(start_worker(long_model))
            server = stack.enter_context(start_router(backend))
            worker = psutil.Process(backend.process.pid)
        events = stack.enter_context(running_stream(server, max_tokens=4000))
        # Holds the stream open for the checks, however fast the model is.
        worker.suspend()
        try:
            server.process.terminate()
            wait_until(lambda: server.http.get("/ready").status_code == 503, "unreadiness")
            assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        finally:
            worker.resume()
        *_, last, done = events
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(timeout=10) == 0


@pytest.mark.parametrize(
    ("signals", "drain_timeout"),
    [([signal.SIGINT], 600), ([signal.SIGTERM] * 2, 600), ([signal.SIGTERM], 0.2)],
    ids=["SIGINT", "second SIGTERM", "deadline"],
)
def test_signal_stops_everything_cleanly(
    long_model: Path, signals: list[signal.Signals], drain_timeout: float
) -> None:
    with serve(long_model, *LONG_FLAGS, "--workers", 2, "--drain-timeout", drain_timeout) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        with running_stream(server) as events:
            for number in signals:
                server.process.send_signal(number)
                time.sleep(0.3)
            assert_ends_with_error(events)
        assert server.process.wait(timeout=10) == 0
        assert not any(worker.is_running() for worker in workers)
        complaints = [line for line in server.log().splitlines() if line[0] in "WEF"]
        assert all("--drain-timeout has passed" in line for line in complaints)
        assert len(complaints) == (drain_timeout < 1)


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
        assert {port.ip.removeprefix("::ffff:") for port in ports} == {"127.0.0.1"}

        time.sleep(0.5)
        before = {process: sum(process.cpu_times()[:2]) for process in (router, worker)}
        time.sleep(seconds)
        for process, used in before.items():
            assert sum(process.cpu_times()[:2]) - used < 0.01 * seconds


def test_only_the_routers_grpc_threads_give_way(dummy_model: Path) -> None:
    def batch_threads(process: psutil.Process) -> set[str]:
        ids = [t.id for t in process.threads() if os.sched_getscheduler(t.id) == os.SCHED_BATCH]
        return {Path(f"/proc/{process.pid}/task/{id}/comm").read_text().strip() for id in ids}

    with serve(dummy_model, *DUMMY_FLAGS) as server:
        (worker,) = workers_of(server)
        assert batch_threads(psutil.Process(server.process.pid)) - {"lifeguard"} == {"event_engine"}
        assert batch_threads(worker) == set()
