"""Which web pages may call a server. tests/page/ checks that a real browser agrees."""

import json
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest

from tests.support.clients import read_events
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of
from tests.support.server import Server, serve, start

SITE, STRANGER = "https://chat.example", "https://other.example"
KEY = {"Authorization": "Bearer sk-7f3a"}
REQUEST = {"prompt": "Hello", "max_tokens": 40, "ignore_eos": True}
# Nothing can listen on it without privileges, and these routers need no worker.
LONE_ROUTER = ("router", "--worker", "127.0.0.1:1")


@pytest.fixture(scope="module")
def server(dummy_model: Path) -> Iterator[Server]:
    origins = json.dumps(["https://Chat.example:443", "http://[::1]:5173"])
    flags = ["--allowed-origins", origins, "--allowed-methods", "GET, POST", "--allow-credentials"]
    env = {"BATON_API_KEY": "sk-7f3a", "BATON_ALLOWED_HEADERS": "Authorization"}
    with serve(dummy_model, *DUMMY_FLAGS, *flags, env=env) as server:
        yield server


def preflight(server: Server, origin: str, method: str = "POST", names: str = "") -> httpx.Response:
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": method,
        "Access-Control-Request-Headers": names,
    }
    return server.http.options("/v1/completions", headers=headers)


def cors_headers(response: httpx.Response) -> dict[str, str]:
    prefix = "access-control-"
    return {
        name.removeprefix(prefix): value
        for name, value in response.headers.items()
        if name.startswith(prefix)
    }


def test_by_default_only_programs_and_the_servers_own_pages_may_call() -> None:
    with start(*LONE_ROUTER) as router:
        own = [
            {},
            {"Origin": router.url},
            # Through a proxy that rewrites Host.
            {"Origin": SITE, "Sec-Fetch-Site": "same-origin"},
        ]
        foreign = [
            {"Origin": SITE},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": router.url.replace("://", "://1")},
            {"Origin": router.url.replace("http", "https"), "Sec-Fetch-Site": "cross-site"},
        ]
        for headers in own + foreign:
            response = router.http.get("/v1/models", headers=headers)
            assert response.status_code == (200 if headers in own else 403), headers
            assert cors_headers(response) == {}
        assert "--allowed-origins" in preflight(router, SITE).json()["error"]["message"]

        # A form can send this with no preflight.
        plain = {"Origin": SITE, "Content-Type": "text/plain"}
        response = router.http.post("/v1/completions", content=json.dumps(REQUEST), headers=plain)
        assert response.status_code == 403
        router.wait_for_metric("baton_request_rejected_total", 1, reason="unauthorized")


def test_a_star_lets_in_every_page() -> None:
    with start(*LONE_ROUTER, "--allowed-origins", '["*"]') as router:
        allowed = cors_headers(preflight(router, STRANGER, "PUT", "authorization,x-stainless-os"))
        assert allowed["allow-origin"] == "*"
        assert allowed["allow-methods"] == "PUT"
        assert allowed["allow-headers"] == "authorization, x-stainless-os"
        assert "allow-credentials" not in allowed
        assert router.http.get("/v1/models", headers={"Origin": "null"}).status_code == 200
        # Only names are copied into the reply.
        assert preflight(router, STRANGER, "GET /").status_code == 403
        assert preflight(router, STRANGER, names="a: b").status_code == 403


@pytest.mark.parametrize("origin", [SITE, "http://[::1]:5173"])
def test_a_preflight_needs_no_key(server: Server, origin: str) -> None:
    response = preflight(server, origin, names="authorization,content-type")
    assert response.status_code == 200
    assert cors_headers(response) == {
        "allow-origin": origin,
        "allow-credentials": "true",
        "allow-methods": "POST",
        "allow-headers": "authorization, content-type",
        "expose-headers": "Retry-After, X-Request-Id",
        "max-age": "600",
    }


def test_only_a_preflight_goes_without_a_key(server: Server) -> None:
    assert server.http.options("/v1/models", headers={"Origin": SITE}).status_code == 401
    disguised = {"Origin": SITE, "Access-Control-Request-Method": "GET"}
    assert server.http.get("/v1/models", headers=disguised).status_code == 401


@pytest.mark.parametrize(
    ("origin", "method", "names", "cause"),
    [
        (STRANGER, "POST", "", "--allowed-origins"),
        (SITE + ".other.example", "POST", "", "--allowed-origins"),
        (SITE, "PUT", "", "method PUT is not in the server's --allowed-methods"),
        (SITE, "POST", "authorization,x-other", "x-other is not in the server's --allowed-headers"),
    ],
)
def test_a_refused_preflight_names_the_flag(
    server: Server, origin: str, method: str, names: str, cause: str
) -> None:
    response = preflight(server, origin, method, names)
    assert response.status_code == 403
    assert cause in response.json()["error"]["message"]
    assert "allow-methods" not in cors_headers(response)


def test_replies_streams_and_errors_carry_the_headers(server: Server) -> None:
    http, headers = server.http, KEY | {"Origin": SITE}
    streamed = http.post("/v1/completions", json=REQUEST | {"stream": True}, headers=headers)
    assert list(read_events(streamed.text.split("\n")))
    responses = [
        streamed,
        http.post("/v1/completions", json=REQUEST, headers=headers),
        http.get("/health", headers=headers),
        http.post("/v1/completions", content="{", headers=headers),
        http.post("/v1/completions", json=REQUEST, headers={"Origin": SITE}),
        http.get("/none", headers=headers),
        http.get("/v1/completions", headers=headers),
        http.post("/v1/completions", content=bytes(17 << 20), headers=headers),
    ]
    assert [each.status_code for each in responses] == [200, 200, 200, 400, 401, 404, 405, 413]
    for response in responses:
        assert cors_headers(response)["allow-origin"] == SITE
        assert response.headers["Vary"] == "Origin"


def test_a_key_does_not_admit_another_origin(server: Server) -> None:
    response = server.http.get("/v1/models", headers=KEY | {"Origin": STRANGER})
    assert response.status_code == 403
    assert cors_headers(response) == {}
    assert response.headers["Vary"] == "Origin"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--allowed-origins", "chat.example"], "SCHEME://HOST"),
        (["--allowed-origins", SITE + "/"], "no slash"),
        (["--allowed-origins", "https://*.example"], "got 'https://*.example'"),
        (["--allowed-origins", "[*]"], "--allowed-origins"),
        (["--allowed-methods", "[1]"], "each item of --allowed-methods"),
        (["--allowed-headers", "a b"], "--allowed-headers"),
        (["--allow-credentials"], "needs --allowed-origins"),
        (["--allow-credentials", "--allowed-origins", "*"], "needs --allowed-origins"),
        (["--allow-credentials", "--allowed-origins", f"{SITE},null"], "needs --allowed-origins"),
    ],
)
def test_a_wrong_flag_stops_start_up(flags: list[str], cause: str) -> None:
    assert cause in error_of(*LONE_ROUTER, *FREE_PORTS, *flags)
