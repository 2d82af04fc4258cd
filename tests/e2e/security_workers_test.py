"""The token and mutual TLS between a router and its workers."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
import pytest

from tests.support.access import Pki, call, channel_to, guarded_methods, make_pki
from tests.support.clients import post
from tests.support.commands import DUMMY_FLAGS, output_of
from tests.support.server import Argument, Server, device, serve, start, wait_until

TOKEN, NEXT_TOKEN = "wt-4be1", "wt-a907"


@pytest.fixture(scope="module")
def pki(tmp_path_factory: pytest.TempPathFactory) -> Pki:
    return make_pki(tmp_path_factory.mktemp("pki"))


def start_worker(model: Path, *flags: Argument) -> contextlib.AbstractContextManager[Server]:
    return start("worker", model, *DUMMY_FLAGS, "--device", device(), *flags)


@pytest.fixture(scope="module")
def token_worker(dummy_model: Path) -> Iterator[Server]:
    with start_worker(dummy_model, "--worker-token", TOKEN, "--worker-token", NEXT_TOKEN) as worker:
        yield worker


@pytest.fixture(scope="module")
def tls_worker(dummy_model: Path, pki: Pki) -> Iterator[Server]:
    """Like a pod's, its certificate has a name and no address."""
    identity = pki.authority.issue("worker", "DNS:localhost")
    flags = (*identity.flags(), "--ssl-ca-certs", pki.authority.certfile)
    with start_worker(dummy_model, *flags) as worker:
        yield worker


def assert_serves(router: Server) -> None:
    wait_until(lambda: router.http.get("/ready").is_success, "the router to be ready")
    reply = post(router, "/v1/completions", prompt="Hello", max_tokens=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3


def assert_stays_apart(router: Server, reason: str) -> None:
    wait_until(lambda: reason in router.log(), f"the log to say {reason!r}")
    assert router.http.get("/ready").status_code == 503


def test_every_method_of_a_worker_needs_the_token(token_worker: Server) -> None:
    with channel_to(token_worker) as channel:
        for method in guarded_methods(token_worker):
            for header in (None, "Bearer", f"Bearer {TOKEN[:-1]}"):
                assert call(channel, method, header) == grpc.StatusCode.UNAUTHENTICATED
            for token in (TOKEN, NEXT_TOKEN):
                assert call(channel, method, f"Bearer {token}") == grpc.StatusCode.OK
    for path in ("/health", "/ready", "/metrics"):
        assert token_worker.http.get(path).status_code == 200


def test_router_attaches_once_its_token_is_right(token_worker: Server, tmp_path: Path) -> None:
    file = tmp_path / "token"
    file.write_text("wt-wrong\n")
    flags = ("--worker", token_worker.grpc_target, "--worker-token-file", file)
    with start("router", *flags) as router:
        assert_stays_apart(
            router, "refuses this router: the key is not this server's --worker-token"
        )
        file.write_text(f"{NEXT_TOKEN}\n")
        assert_serves(router)
        assert "wt-" not in router.log() + token_worker.log()


def by_name(worker: Server) -> str:
    return worker.grpc_target.replace("127.0.0.1", "dns:///localhost")


def test_members_from_dns_are_checked_against_the_name(tls_worker: Server, pki: Pki) -> None:
    flags = (*pki.client.flags("--worker-ssl"), "--worker-ssl-ca-certs", pki.authority.certfile)
    with start("router", "--worker", by_name(tls_worker), *flags) as router:
        assert_serves(router)
    flags = ("--worker", tls_worker.grpc_target, *flags)
    with start("router", *flags) as router:
        assert_stays_apart(router, "Hostname Verification Check failed")
    with start("router", *flags, "--worker-ssl-server-name", "localhost") as router:
        assert_serves(router)
    assert tls_worker.url.startswith("http://")
    assert tls_worker.http.get("/ready").status_code == 200


def test_each_side_refuses_an_untrusted_certificate(tls_worker: Server, pki: Pki) -> None:
    trusting = ("--worker-ssl-ca-certs", pki.authority.certfile)
    doubting = ("--worker-ssl-ca-certs", pki.other_authority.certfile)
    for flags, reason in (
        (trusting, "needs a client certificate"),
        ((*doubting, *pki.client.flags("--worker-ssl")), "certificate verify failed"),
    ):
        with start("router", "--worker", by_name(tls_worker), *flags) as router:
            assert_stays_apart(router, reason)


def test_router_attaches_once_its_certificate_is_renewed(
    tls_worker: Server, pki: Pki, tmp_path: Path
) -> None:
    file = tmp_path / "router.pem"
    file.write_text(pki.stranger.certfile.read_text() + pki.stranger.keyfile.read_text())
    flags = ("--worker-ssl-certfile", file, "--worker-ssl-ca-certs", pki.authority.certfile)
    with start("router", "--worker", by_name(tls_worker), *flags) as router:
        assert_stays_apart(router, f"Waiting for worker {tls_worker.grpc_target}")
        file.write_text(pki.client.certfile.read_text() + pki.client.keyfile.read_text())
        assert_serves(router)


def test_serve_guards_its_workers_and_keeps_secrets_from_them(dummy_model: Path) -> None:
    env = {"BATON_ADMIN_KEY": "sk-admin", "BATON_WORKER_TOKEN": "wt-unused"}
    with serve(dummy_model, *DUMMY_FLAGS, "--api-key", "sk-api", env=env) as server:
        (worker,) = psutil.Process(server.process.pid).children()
        token = worker.environ()["BATON_WORKER_TOKEN"]
        assert len(token) == 64
        assert token not in " ".join(worker.cmdline()) + server.log()
        assert not {"sk-api", "sk-admin"} & {*worker.environ().values()}
        assert "sk-a" not in " ".join(worker.cmdline())

        status = output_of("status", "--target", server.grpc_target, "--json", env=env)
        with channel_to(
            replace(server, grpc_target=json.loads(status)["workers"][0]["address"])
        ) as channel:
            for header in (None, "Bearer sk-api", "Bearer wt-unused"):
                code = call(channel, "/baton.v1.Worker/Attach", header)
                assert code == grpc.StatusCode.UNAUTHENTICATED
