"""Keys and TLS between clients and a router. Routes and methods are listed by the server itself."""

import contextlib
import json
import re
import shutil
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import openai
import pytest

from tests.support.access import (
    ADMIN_SERVICE,
    OPEN_SERVICES,
    Pki,
    call,
    channel_to,
    guarded_methods,
    http_client,
    make_pki,
)
from tests.support.certificates import LOOPBACK_NAMES, Identity, make_authority, openssl
from tests.support.clients import read_events
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of, output_of
from tests.support.network import NoNamespacesError, private_network
from tests.support.server import Server, serve, start, wait_until

KEY, OLD_KEY, ADMIN_KEY = "sk-new-7f3a", "sk-old-91c2", "sk-admin-5d08"
WRONG_HEADERS = [
    None,
    "Bearer",
    f"Bearer {KEY[:-1]}",
    f"Bearer {KEY}0",
    f"Bearer {KEY.upper()}",
    f"Bearer {KEY},{OLD_KEY}",
    f"Basic {KEY}",
    KEY,
]
PAGE_FILES = ("api.js", "chat.js", "cluster.js", "dom.js", "icon.svg", "main.js", "style.css")
OPEN_PATHS = ("/health", "/ready", "/metrics", "/", *(f"/page/{name}" for name in PAGE_FILES))
OPEN_ROUTES = {("GET", path) for path in OPEN_PATHS}
ADMIN_ROUTES = {
    ("GET", "/admin/status"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
}
REFUSALS = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}
REQUEST = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
TEMPLATE = ("--chat-template", "{{ messages[0].content }}")
# Nothing can listen on it without privileges, and these routers need no worker.
LONE_ROUTER = ("router", "--worker", "127.0.0.1:1")


@dataclass(frozen=True)
class Guarded:
    server: Server
    authority: Identity | None  # Set if it has TLS.


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def routes_of(http: httpx.Client) -> set[tuple[str, str]]:
    """A 404 lists them all."""
    message = http.get("/none", headers=bearer(KEY)).json()["error"]["message"]
    routes = set(re.findall(r"([A-Z]+) (/[^,]*)", message))
    assert routes > OPEN_ROUTES | {("POST", "/v1/completions")}
    return routes


@pytest.fixture(scope="module")
def pki(tmp_path_factory: pytest.TempPathFactory) -> Pki:
    return make_pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture(scope="module", params=["plaintext", "tls"])
def guarded(request: pytest.FixtureRequest, dummy_model: Path, pki: Pki) -> Iterator[Guarded]:
    authority = pki.authority if request.param == "tls" else None
    flags = ("--api-key", f"{KEY},{OLD_KEY}", *(pki.server.flags() if authority else ()))
    env = {"BATON_ADMIN_KEY": ADMIN_KEY + "\n"}
    with serve(dummy_model, *DUMMY_FLAGS, *TEMPLATE, *flags, env=env) as server:
        yield Guarded(server, authority)


def test_every_route_but_the_probes_and_the_page_needs_an_api_key(guarded: Guarded) -> None:
    with http_client(guarded.server, guarded.authority) as http:
        for method, path in OPEN_ROUTES:
            assert http.request(method, path).status_code == 200
        for method, path in routes_of(http) - OPEN_ROUTES - ADMIN_ROUTES:
            for header in (*WRONG_HEADERS, f"Bearer {ADMIN_KEY}"):
                headers = {"Authorization": header} if header else {}
                response = http.request(method, path, json=REQUEST, headers=headers)
                assert response.status_code == 401, (path, header)
                assert response.headers["WWW-Authenticate"] == "Bearer"
                assert response.json()["error"]["code"] == "invalid_api_key"
            for header in (f"Bearer {KEY}", f"bearer  {OLD_KEY}"):
                response = http.request(method, path, headers={"Authorization": header})
                assert response.status_code in (200, 400, 404), (path, header)


def test_status_over_http_needs_the_admin_key(guarded: Guarded) -> None:
    with http_client(guarded.server, guarded.authority) as http:
        for path in ("/admin/status", "/%61dmin%2fstatus"):
            assert http.get(path).status_code == 401
            assert http.get(path, headers=bearer(KEY)).status_code == 403
            [worker] = http.get(path, headers=bearer(ADMIN_KEY)).json()["workers"]
            assert worker["model"] == guarded.server.model
        assert http.get("/page/%2e%2e/admin/status").status_code == 404


def test_adapters_change_only_with_the_admin_key(guarded: Guarded) -> None:
    with http_client(guarded.server, guarded.authority) as http:
        for path in ("/v1/load_lora_adapter", "/v1/%75nload_lora_adapter?a"):
            statuses = [
                http.post(path, headers=bearer(k)).status_code for k in ("a", KEY, ADMIN_KEY)
            ]
            assert statuses == [401, 403, 400]


def test_other_spellings_of_a_route_need_the_key(guarded: Guarded) -> None:
    with http_client(guarded.server, guarded.authority) as http:
        for path in ("/v1/%6dodels", "/v1/models?/health", "/v1/models/health", "/health/x"):
            assert http.get(path).status_code == 401, path
        assert http.head("/v1/models").status_code == 401
        # A key counts for its request, not for its connection.
        assert http.get("/v1/models", headers=bearer(KEY)).status_code == 200
        assert http.get("/v1/models").status_code == 401


def test_every_method_but_health_and_reflection_needs_its_key(guarded: Guarded) -> None:
    methods = guarded_methods(guarded.server, has_tls=guarded.authority is not None)
    assert {"/baton.v1.Inference/ChatStream", f"{ADMIN_SERVICE}Drain"} < set(methods)
    with channel_to(guarded.server, guarded.authority) as channel:
        assert call(channel, f"{OPEN_SERVICES[0]}Check") == grpc.StatusCode.OK
        for method in methods:
            for header in WRONG_HEADERS:
                assert call(channel, method, header) == grpc.StatusCode.UNAUTHENTICATED, method
            with_admin_key, *with_api_keys = (
                call(channel, method, f"Bearer {key}") for key in (ADMIN_KEY, KEY, OLD_KEY)
            )
            if method.startswith(ADMIN_SERVICE):
                assert with_admin_key not in REFUSALS
                assert set(with_api_keys) == {grpc.StatusCode.PERMISSION_DENIED}
            else:
                assert with_admin_key == grpc.StatusCode.UNAUTHENTICATED
                assert not REFUSALS & set(with_api_keys)


def test_refused_generations_are_counted_and_no_key_is_logged(guarded: Guarded) -> None:
    server = guarded.server
    with http_client(server, guarded.authority) as http:

        def count() -> float:
            pattern = r'^baton_request_rejected_total\{.*reason="unauthorized".*\} (\S+)'
            return sum(map(float, re.findall(pattern, http.get("/metrics").text, re.MULTILINE)))

        def is_logged(request_id: str) -> bool:
            return f"request_id={request_id} " in server.log()

        http.post("/v1/completions", headers={"X-Request-Id": "before"})
        wait_until(lambda: is_logged("before"), "earlier refusals to be counted")
        before = count()
        with channel_to(server, guarded.authority) as channel:
            call(channel, "/baton.v1.Inference/ChatStream", "Bearer sk-wrong")
            call(channel, "/baton.v1.Inference/ListModels")
        http.get("/v1/models")
        for path in ("/api/v1/generate", "/api/extra/generate/stream", "/api/extra/abort"):
            http.post(path)
        http.post("/v1/chat/completions", headers={"X-Request-Id": "after", **bearer("sk-wrong")})
        wait_until(lambda: is_logged("after"), "the refusals to be counted")
        assert count() == before + 4
    assert "sk-" not in server.log()


def test_openai_client_streams_with_its_key(guarded: Guarded) -> None:
    url, model = f"{guarded.server.url}/v1", guarded.server.model
    with http_client(guarded.server, guarded.authority) as http:
        client = openai.OpenAI(base_url=url, api_key=KEY, http_client=http)
        *_, last = client.completions.create(
            model=model,
            prompt="Hello",
            max_tokens=50,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        assert last.usage is not None
        assert last.usage.completion_tokens == 50
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="none").models.list()


def test_large_bodies_pass_in_both_directions(guarded: Guarded) -> None:
    text = "0123456789" * 100_000
    with http_client(guarded.server, guarded.authority) as http:
        reply = http.post("/tokenize", json={"prompt": text}, headers=bearer(KEY))
        # The dummy model's tokens are bytes.
        assert reply.json()["count"] == len(text)
        # The client is still sending when it is refused, and gets the reply all the same.
        assert http.post("/tokenize", json={"prompt": text * 8}).status_code == 401


def test_commands_present_keys(guarded: Guarded, tmp_path: Path) -> None:
    target = ["--target", guarded.server.grpc_target]
    if guarded.authority:
        assert "--ssl-ca-certs" in error_of("status", *target)
        assert "certificate" in error_of("status", *target, "--tls")
        target += ["--ssl-ca-certs", str(guarded.authority.certfile)]
    chat = ("chat", "Hello", "--max-tokens", 2, *target)
    bench = ("bench", "--input-len", 8, "--output-len", 2, "--num-prompts", 3, "--json", *target)
    for command in (chat, bench):
        assert "--api-key" in error_of(*command)
    for command in (("status", *target), ("drain", "nobody", *target)):
        assert "--admin-key" in error_of(*command, "--admin-key", KEY)

    (tmp_path / "key").write_text(KEY)
    output_of(*chat, "--api-key-file", tmp_path / "key", env={"BATON_API_KEY": "stale"})
    assert json.loads(output_of(*bench, env={"BATON_API_KEY": KEY}))["completed"] == 3
    assert "serving" in output_of("status", *target, "--admin-key", ADMIN_KEY)
    assert "no worker has" in error_of("drain", "nobody", *target, "--admin-key", ADMIN_KEY)


def test_admin_calls_are_off_with_an_api_key_alone() -> None:
    with start(*LONE_ROUTER, "--api-key", KEY) as router:
        for flags in ((), ("--admin-key", KEY)):
            assert "no --admin-key" in error_of("status", "--target", router.grpc_target, *flags)


def test_admin_calls_are_off_with_client_certificates_alone(pki: Pki) -> None:
    trust = ("--ssl-ca-certs", pki.authority.certfile)
    with start(*LONE_ROUTER, *pki.server.flags(), *trust) as router:
        error = error_of("status", "--target", router.grpc_target, *trust, *pki.client.flags())
    assert "--ssl-ca-certs but no --admin-key" in error


def test_an_admin_key_alone_leaves_inference_open() -> None:
    with start(*LONE_ROUTER, "--admin-key", ADMIN_KEY) as router:
        assert router.http.get("/v1/models").status_code == 200
        assert "--admin-key" in error_of("status", "--target", router.grpc_target)
        output_of("status", "--target", router.grpc_target, "--admin-key", ADMIN_KEY)


@pytest.fixture(scope="module")
def mutual(dummy_model: Path, pki: Pki) -> Iterator[Server]:
    flags = (*pki.server.flags(), "--ssl-ca-certs", pki.authority.certfile)
    with serve(dummy_model, *DUMMY_FLAGS, *flags, "--admin-key", ADMIN_KEY) as server:
        yield server


def test_every_route_but_the_probes_needs_a_trusted_certificate(mutual: Server, pki: Pki) -> None:
    with (
        http_client(mutual, pki.authority, pki.client) as trusted,
        http_client(mutual, pki.authority, pki.stranger) as untrusted,
        http_client(mutual, pki.authority) as anonymous,
    ):
        assert trusted.post("/v1/completions", json=REQUEST).status_code == 200
        for route in routes_of(trusted):
            # It has no admin key, so admin calls are off.
            assert (trusted.request(*route).status_code == 401) == (route in ADMIN_ROUTES)
            assert anonymous.request(*route).status_code == (200 if route in OPEN_ROUTES else 401)
            with pytest.raises(httpx.TransportError):
                untrusted.request(*route)


def test_every_method_needs_a_trusted_certificate(mutual: Server, pki: Pki) -> None:
    with (
        channel_to(mutual, pki.authority, pki.client) as trusted,
        channel_to(mutual, pki.authority, pki.stranger) as untrusted,
        channel_to(mutual, pki.authority) as anonymous,
        channel_to(mutual) as plaintext,
    ):
        assert call(anonymous, f"{OPEN_SERVICES[0]}Check") == grpc.StatusCode.OK
        for method in guarded_methods(mutual, has_tls=True):
            assert call(trusted, method, f"Bearer {ADMIN_KEY}") not in {
                *REFUSALS,
                grpc.StatusCode.UNAVAILABLE,
            }
            assert call(anonymous, method) == grpc.StatusCode.UNAUTHENTICATED
            assert call(untrusted, method) == grpc.StatusCode.UNAVAILABLE
            assert call(plaintext, method) == grpc.StatusCode.UNAVAILABLE


def test_commands_check_the_server_and_show_a_certificate(mutual: Server, pki: Pki) -> None:
    status = ("status", "--target", mutual.grpc_target, "--ssl-ca-certs", pki.authority.certfile)
    assert "client certificate" in error_of(*status)
    status += (*pki.client.flags(), "--admin-key", ADMIN_KEY)
    assert "serving" in output_of(*status)
    assert "certificate" in error_of(*status, "--ssl-ca-certs", pki.other_authority.certfile)
    assert "certificate" in error_of(*status, "--ssl-server-name", "another.test")


@contextlib.contextmanager
def tls_request(server: Server, pki: Pki, body: dict[str, object]) -> Iterator[ssl.SSLSocket]:
    """It is HTTP/1.0, whose stream only the end of the connection ends."""
    context = ssl.create_default_context(cafile=pki.authority.certfile)
    context.load_cert_chain(pki.client.certfile, pki.client.keyfile)
    url, data = httpx.URL(server.url), json.dumps(body)
    with context.wrap_socket(
        socket.create_connection((url.host, url.port or 443), 60),
        server_hostname=url.host,
        suppress_ragged_eofs=False,
    ) as connection:
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        yield connection


def test_tls_streams_end_cleanly_and_stop_with_their_client(mutual: Server, pki: Pki) -> None:
    with tls_request(mutual, pki, REQUEST | {"stream": True}) as connection:
        text = connection.makefile("rb").read().decode().partition("\r\n\r\n")[2]
    assert list(read_events(text.split("\n")))[-1]["choices"][0]["finish_reason"] == "length"

    endless = REQUEST | {"stream": True, "n": 128, "max_tokens": 4000}
    with tls_request(mutual, pki, endless) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: "outcome=abort code=CANCELLED" in mutual.log(), "the request to end")


def test_plain_http_on_a_tls_port_gets_no_answer(mutual: Server) -> None:
    with pytest.raises(httpx.TransportError):
        httpx.get(mutual.url.replace("https", "http") + "/v1/models", trust_env=False)


def as_windows_saves(*sources: Path, to: Path) -> Path:
    texts = (source.read_text().replace("\n", " \r\n") for source in sources)
    to.write_bytes("".join(f"\ufeff{text}\r\n" for text in texts).encode())
    return to


def test_files_as_people_save_them(pki: Pki, tmp_path: Path) -> None:
    (tmp_path / "keys").write_text(f"{KEY}\n\n#{ADMIN_KEY}\n  {OLD_KEY}")
    intermediate = make_authority(tmp_path, "intermediate", pki.authority)
    leaf = intermediate.issue("leaf")
    bundle = as_windows_saves(leaf.keyfile, leaf.certfile, intermediate.certfile, to=tmp_path / "b")
    roots = as_windows_saves(
        pki.other_authority.certfile, pki.authority.certfile, to=tmp_path / "roots"
    )
    keys = as_windows_saves(tmp_path / "keys", to=tmp_path / "keys")
    flags = ("--api-key-file", keys, "--admin-key-file", keys, "--ssl-certfile", bundle)
    with start(*LONE_ROUTER, *flags) as router, http_client(router, pki.authority) as http:
        for key, status in ((KEY, 200), (OLD_KEY, 200), (f"#{ADMIN_KEY}", 401)):
            assert http.get("/v1/models", headers=bearer(key)).status_code == status
        target = ("--target", router.grpc_target, "--ssl-ca-certs", roots)
        output_of("status", *target, "--admin-key-file", keys)


@pytest.fixture(scope="module")
def bad_files(pki: Pki) -> Path:
    folder = pki.authority.certfile.parent
    dates = ("-not_before", "20200101000000Z", "-not_after", "20200102000000Z")
    pki.authority.issue("expired", LOOPBACK_NAMES, *dates)
    key = pki.server.keyfile
    openssl("pkey", "-in", key, "-aes128", "-passout", "pass:abcd", "-out", folder / "locked")
    certificate = pki.server.certfile.read_text()
    (folder / "cut").write_text(certificate + certificate[:200])
    (folder / "blank").write_text("\ufeff# None yet.\r\n\r\n")
    (folder / "spaced").write_text(f"{KEY}\nsk-two words\n")
    (folder / "utf16").write_text(KEY, encoding="utf-16")
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--api-key=", "--api-key is empty"),
        ("--api-key --no-failover", "--api-key is empty"),
        ("--api-key ,", "--api-key is empty"),
        ("--api-key sk-one sk-two", "--api-key takes one word"),
        ("--admin-key sk-é", "--admin-key: a key is printable ASCII"),
        ("--api-key-file @missing", "--api-key-file @missing: No such file"),
        ("--api-key-file @", "--api-key-file @: Is a directory"),
        ("--api-key-file @blank", "--api-key-file @blank: it holds no key"),
        ("--api-key-file /dev/null", "it holds no key"),
        ("--admin-key-file @spaced", "--admin-key-file @spaced: line 2"),
        ("--worker-token-file @utf16", "--worker-token-file @utf16: it is binary or UTF-16"),
        ("--ssl-keyfile @server.key", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-ca-certs @server.crt", "--ssl-ca-certs needs --ssl-certfile"),
        ("--ssl-certfile @server.crt", "--ssl-keyfile is not set"),
        ("--ssl-certfile @server.key --ssl-keyfile @server.crt", "holds no PEM certificate"),
        ("--ssl-certfile @server.crt --ssl-keyfile @client.key", "@client.key: it is not the key"),
        ("--ssl-certfile @server.crt --ssl-keyfile @locked", "@locked: the key has a password"),
        ("--ssl-certfile @cut --ssl-keyfile @server.key", "@cut: certificate 2 is damaged"),
        ("--ssl-certfile @expired.crt --ssl-keyfile @expired.key", "has expired"),
        ("--worker-ssl-ca-certs @expired.crt", "@expired.crt: every authority has expired"),
        ("--worker-ssl-ca-certs @blank", "--worker-ssl-ca-certs @blank: it holds no PEM"),
    ],
)
def test_bad_setting_stops_start_up_by_name(bad_files: Path, flags: str, message: str) -> None:
    arguments = [word.replace("@", f"{bad_files}/") for word in flags.split()]
    error = error_of(*LONE_ROUTER, *arguments, *FREE_PORTS)
    assert message.replace("@", f"{bad_files}/") in error
    assert "sk-" not in error


@pytest.mark.parametrize("command", [LONE_ROUTER, ("worker", "./no-such-model")])
def test_no_security_flag_takes_an_empty_value(command: tuple[str, ...]) -> None:
    usage = output_of(command[0], "--help")
    flags = re.findall(r"^ +(--[a-z-]+) (?:KEY|FILE|NAME)(?!=)", usage, re.M)
    assert {"--worker-token", "--ssl-certfile"} < set(flags)
    for flag in flags:
        variable = "BATON" + flag[1:].upper().replace("-", "_")
        assert f"{flag}: it is empty" in error_of(*command, *FREE_PORTS, flag, "")
        assert variable in error_of(*command, *FREE_PORTS, env={variable: ""})


def test_renewed_keys_and_certificates_are_picked_up(pki: Pki, tmp_path: Path) -> None:
    def mount(name: str, key: str, identity: Identity) -> None:
        """Swaps all the files at once through a link, as Kubernetes does."""
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys").write_text(key)
        shutil.copy(identity.certfile, tmp_path / name / "crt")
        shutil.copy(identity.keyfile, tmp_path / name / "key")
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(tmp_path / "now")

    def assert_serves(key: str, refused_key: str, authority: Identity) -> None:
        method = "/baton.v1.Inference/ListModels"
        with http_client(router, authority) as http, channel_to(router, authority) as channel:
            assert http.get("/v1/models", headers=bearer(key)).status_code == 200
            assert http.get("/v1/models", headers=bearer(refused_key)).status_code == 401
            assert call(channel, method, f"Bearer {key}") == grpc.StatusCode.OK
            assert call(channel, method, f"Bearer {refused_key}") in REFUSALS

    mount("first", OLD_KEY, pki.server)
    files = Identity(tmp_path / "now/crt", tmp_path / "now/key")
    with start(*LONE_ROUTER, *files.flags(), "--api-key-file", tmp_path / "now/keys") as router:
        assert_serves(OLD_KEY, KEY, pki.authority)
        mount("second", KEY, pki.stranger)
        wait_until(lambda: router.log().count("Reloaded") == 3, "the renewal")
        assert_serves(KEY, OLD_KEY, pki.other_authority)
        mount("botched", "", Identity(pki.server.certfile, pki.client.keyfile))
        wait_until(lambda: router.log().count("stays in use") == 2, "the complaints")
        assert_serves(KEY, OLD_KEY, pki.other_authority)


def test_listening_beyond_loopback_without_a_key_warns() -> None:
    with contextlib.ExitStack() as stack:
        try:
            launcher = stack.enter_context(private_network(num_hosts=0)).hub.launcher
        except NoNamespacesError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for flags, warns in (
            (("--host", "0.0.0.0"), True),
            (("--host", "0.0.0.0", "--admin-key", ADMIN_KEY), True),
            (("--host", "0.0.0.0", "--api-key", KEY), False),
            (("--host", "127.0.0.2"), False),
        ):
            with start(*LONE_ROUTER, *flags, launcher=launcher) as router:
                assert bool(re.search("^W.*with no --api-key", router.log(), re.M)) == warns
