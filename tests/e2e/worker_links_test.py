"""What gRPC leaves to its user: names that come to mean another address, and frozen peers."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.commands import DUMMY_FLAGS
from tests.support.network import NoNamespacesError, private_network
from tests.support.server import Server, start, wait_until

WORKER_FLAGS = (*DUMMY_FLAGS, "--device", "cpu", "--handoff-buffer-mb", "0")


def is_ready(router: Server) -> bool:
    return router.http.get("/ready").is_success


def test_a_worker_is_found_once_its_name_leads_to_it(dummy_model: Path, tmp_path: Path) -> None:
    # The name is also one of gRPC's schemes.
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.2 unix\n")
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(private_network(num_hosts=0)).hub
        except NoNamespacesError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        stack.enter_context(host.entered())
        worker = stack.enter_context(
            start("worker", dummy_model, *WORKER_FLAGS, launcher=host.launcher)
        )
        address = worker.grpc_target.replace("127.0.0.1", "unix")
        launcher = (*host.launcher, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts)
        router = stack.enter_context(start("router", "--worker", address, launcher=launcher))

        wait_until(lambda: "127.0.0.2" in router.log(), "a try at the old address", 20)
        hosts.write_text("127.0.0.1 unix\n")
        # Left to itself, gRPC would look again after 30 s.
        wait_until(lambda: is_ready(router), "the worker", 20)
        assert router.log().count("Waiting for worker") == 1


@pytest.mark.skipif(not os.environ.get("BATON_TEST_KEEPALIVE"), reason="set BATON_TEST_KEEPALIVE")
def test_a_worker_lets_go_of_a_frozen_router(dummy_model: Path) -> None:
    with (
        start("worker", dummy_model, *WORKER_FLAGS) as worker,
        start("router", "--worker", worker.grpc_target) as router,
    ):

        def is_connected() -> bool:
            connections = psutil.Process(worker.process.pid).net_connections()
            return any(connection.status == psutil.CONN_ESTABLISHED for connection in connections)

        wait_until(lambda: is_ready(router), "the worker")
        assert is_connected()
        router.process.send_signal(signal.SIGSTOP)
        try:
            # The docs say about 40 s. With gRPC's own wait for an answer, it would be 80.
            wait_until(lambda: not is_connected(), "the connection to close", 55)
        finally:
            router.process.send_signal(signal.SIGCONT)
