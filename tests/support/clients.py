"""Clients of a running server that share no code with it."""

import functools
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from tests.support.server import REQUEST_SECONDS, Server

SERVICE = "baton.v1.Inference"

Json = dict[str, Any]


def grpcurl(server: Server, *arguments: str, flags: Iterable[str] = ()) -> str:
    """What grpcurl prints. It learns the API through reflection."""
    program = Path(sys.executable).with_name("grpcurl")
    command = [str(program), "-plaintext", *flags, server.grpc_target, *arguments]
    return subprocess.check_output(command, text=True, timeout=REQUEST_SECONDS)


class GrpcClient:
    """A grpcio client whose messages are built from the descriptors that the server publishes."""

    def __init__(self, server: Server) -> None:
        with tempfile.NamedTemporaryFile() as file:
            grpcurl(server, "describe", SERVICE, flags=["-protoset-out", file.name])
            files = descriptor_pb2.FileDescriptorSet.FromString(Path(file.name).read_bytes()).file
        self.descriptors = descriptor_pool.DescriptorPool()
        for descriptor in files:
            self.descriptors.Add(descriptor)
        # A fixed flow-control window, so that a call that is not read soon holds the server back.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(server.grpc_target, options)

    def start(
        self, method: str, request: Json, timeout: float = REQUEST_SECONDS, request_id: str = ""
    ) -> Any:
        """Starts a call: an iterator of messages if it streams, otherwise a future."""
        descriptor = self.descriptors.FindMethodByName(f"{SERVICE}.{method}")
        request_type = message_factory.GetMessageClass(descriptor.input_type)
        reply_type = message_factory.GetMessageClass(descriptor.output_type)
        signature = (f"/{SERVICE}/{method}", request_type.SerializeToString, reply_type.FromString)
        message = json_format.ParseDict(request, request_type())
        metadata = [("x-request-id", request_id)] if request_id else None
        if descriptor.server_streaming:
            return self.channel.unary_stream(*signature)(message, timeout, metadata)
        return self.channel.unary_unary(*signature).future(message, timeout, metadata)

    def call(self, method: str, request: Json) -> Any:
        return self.start(method, request).result()


@functools.cache
def grpc_client(server: Server) -> GrpcClient:
    return GrpcClient(server)


def post(server: Server, path: str, **body: object) -> Any:
    """The JSON of a reply that must succeed."""
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def read_events(lines: Iterable[str]) -> Iterator[Json]:
    """The events of a stream that must end properly."""
    for line in lines:
        if line == "data: [DONE]":
            return
        if line:
            assert line.startswith("data: "), line
            yield json.loads(line.removeprefix("data: "))
    raise AssertionError("the stream ended without [DONE]")


def stream(server: Server, path: str, **body: object) -> list[Json]:
    """The chunks of a streamed reply that must succeed."""
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return list(read_events(response.text.split("\n")))


def send_and_hold(server: Server, path: str, **body: object) -> socket.socket:
    """Sends a request and reads nothing. It is HTTP/1.0, so a stream comes without chunk sizes."""
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port or 80), REQUEST_SECONDS)
    data = json.dumps(body).encode()
    connection.sendall(
        f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection
