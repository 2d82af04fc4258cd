"""Credentials and channel options, for both clients."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

DEFAULT_TARGET = "localhost:50051"

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files, named like the `--ssl-*` flags of `baton chat`. `Tls()` trusts the public CAs."""

    ca_certs: str | os.PathLike[str] | None = None
    # The client's own certificate, for a server that asks for one.
    certfile: str | os.PathLike[str] | None = None
    keyfile: str | os.PathLike[str] | None = None
    # The name wanted in the server's certificate, if that is not the target's host.
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.certfile is None) != (self.keyfile is None):
            raise ValueError("certfile and keyfile go together")

    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            root_certificates=_read_pem(self.ca_certs),
            private_key=_read_pem(self.keyfile),
            certificate_chain=_read_pem(self.certfile),
        )


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    content = Path(path).read_bytes()
    # Given an empty file, gRPC would quietly trust the public CAs instead.
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content


def channel_options(tls: Tls | None) -> list[tuple[str, int | str]]:
    # A long reply with log-probabilities can pass gRPC's default limit of 4 MiB.
    options: list[tuple[str, int | str]] = [("grpc.max_receive_message_length", -1)]
    if tls is not None and tls.server_name is not None:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options


def bearer(key: str | None, name: str) -> Metadata:
    """The metadata that presents `key`, which may be the whole text of a key file."""
    if key is None:
        return ()
    key = key.removeprefix("\ufeff").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"{name} must be one line of ASCII text")
    return (("authorization", f"Bearer {key}"),)
