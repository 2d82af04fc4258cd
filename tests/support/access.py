"""Clients that show keys and certificates, and call whichever methods a server says it has."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import httpx

from tests.support.certificates import Identity, make_authority
from tests.support.clients import grpcurl
from tests.support.server import REQUEST_SECONDS, Server

OPEN_SERVICES = ("/grpc.health.v1.Health/", "/grpc.reflection.")
ADMIN_SERVICE = "/baton.v1.Admin/"


@dataclass(frozen=True)
class Pki:
    authority: Identity
    server: Identity
    client: Identity
    other_authority: Identity
    stranger: Identity  # From the other authority.


def make_pki(folder: Path) -> Pki:
    ours, other = make_authority(folder, "authority"), make_authority(folder, "other")
    return Pki(ours, ours.issue("server"), ours.issue("client"), other, other.issue("stranger"))


def http_client(
    server: Server, authority: Identity | None = None, identity: Identity | None = None
) -> httpx.Client:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        context.load_verify_locations(authority.certfile)
    if identity:
        context.load_cert_chain(identity.certfile, identity.keyfile)
    return httpx.Client(
        base_url=server.url, verify=context, timeout=REQUEST_SECONDS, trust_env=False
    )


def channel_to(
    server: Server, authority: Identity | None = None, identity: Identity | None = None
) -> Any:
    """With a connection of its own, in plaintext unless there is an `authority` to trust."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if authority is None:
        return grpc.insecure_channel(server.grpc_target, options)
    files = (authority.certfile, *((identity.keyfile, identity.certfile) if identity else ()))
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
    return grpc.secure_channel(server.grpc_target, credentials, options)


def call(channel: Any, method: str, authorization: str | None = None) -> Any:
    """The status code of a call with one empty message, which suits any kind of method."""
    metadata = [("authorization", authorization)] if authorization else []
    try:
        list(channel.stream_stream(method)(iter([b""]), REQUEST_SECONDS, metadata))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def guarded_methods(server: Server, has_tls: bool = False) -> list[str]:
    """All that reflection lists, as /SERVICE/METHOD, but those of health and reflection."""
    flags = ["-plaintext=false", "-insecure"] if has_tls else []
    methods = [
        f"/{service}/{method.rpartition('.')[2]}"
        for service in grpcurl(server, "list", flags=flags).split()
        if not f"/{service}/".startswith(OPEN_SERVICES)
        for method in grpcurl(server, "list", service, flags=flags).split()
    ]
    assert methods
    return methods
