"""Clients of every temper for a soak. Each sends one request, and says what it saw of its end."""

import asyncio
import contextlib
import enum
import json
import random
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import grpc

from tests.support.clients import grpc_client, read_events
from tests.support.server import Server
from tests.support.streams import Json, random_tokens

PREFIXES = [random_tokens(32, seed) for seed in range(8)]
STALL_SECONDS = 1.5


class Ending(enum.Enum):
    WHOLE = enum.auto()  # It got every token, and the finish reason.
    REFUSED = enum.auto()  # The queue was full.
    DROPPED = enum.auto()  # It was told that it had left too much unread.
    LEFT_RUNNING = enum.auto()  # It went away after a token.
    LEFT_UNANSWERED = enum.auto()  # It went away without having read anything.


@dataclass(frozen=True)
class Call:
    server: Server
    id: str
    prompt: list[int]
    num_tokens: int

    @staticmethod
    def draw(server: Server, id: str, rng: random.Random) -> "Call":
        prompt = rng.choice(PREFIXES) + rng.choices(range(256), k=rng.randint(1, 40))
        return Call(server, id, prompt, rng.randint(8, 64))


@contextlib.asynccontextmanager
async def _send(
    call: Call, *, is_narrow: bool = False, **fields: object
) -> AsyncIterator[asyncio.StreamReader]:
    """HTTP/1.0, so a reply has no chunk sizes. Little can be under way on a narrow connection."""
    address = urlsplit(call.server.url)
    connection = socket.socket()
    if is_narrow:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.connect((address.hostname, address.port))
    reader, writer = await asyncio.open_connection(sock=connection, limit=1024)
    request = {"prompt": call.prompt, "max_tokens": call.num_tokens, "ignore_eos": True}
    body = json.dumps(request | {"return_token_ids": True} | fields)
    head = f"POST /v1/completions HTTP/1.0\r\nX-Request-Id: {call.id}\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    try:
        yield reader
    finally:
        writer.close()


def _judge(reply: bytes, num_tokens: int) -> Ending:
    """Raises unless the reply has exactly one ending."""
    head, body = reply.decode().split("\r\n\r\n", 1)
    if head.split()[1] == "429":
        return Ending.REFUSED
    assert head.split()[1] == "200", reply
    is_stream = "text/event-stream" in head
    events: list[Json] = list(read_events(body.split("\n"))) if is_stream else [json.loads(body)]
    error = events.pop()["error"] if "error" in events[-1] else None
    choices = [event["choices"][0] for event in events]
    reasons = [choice["finish_reason"] for choice in choices]
    if error:
        assert "unread" in error["message"], error
        assert not any(reasons), reasons
        return Ending.DROPPED
    assert reasons == [None] * (len(reasons) - 1) + ["length"], reasons
    assert sum(len(choice["token_ids"]) for choice in choices) == num_tokens
    return Ending.WHOLE


async def read_stream(call: Call) -> Ending:
    async with _send(call, stream=True) as reader:
        return _judge(await reader.read(), call.num_tokens)


async def read_reply(call: Call) -> Ending:
    async with _send(call) as reader:
        return _judge(await reader.read(), call.num_tokens)


async def read_slowly(call: Call) -> Ending:
    async with _send(call, is_narrow=True, stream=True) as reader:
        reply = b""
        while piece := await reader.read(1024):
            reply += piece
            await asyncio.sleep(0.1)
        return _judge(reply, call.num_tokens)


async def stall(call: Call) -> Ending:
    """Asks for more than the sockets can hold, and stops reading for a while."""
    call = replace(call, num_tokens=256)
    async with _send(
        call, is_narrow=True, stream=True, logprobs=20, return_tokens_as_token_ids=True
    ) as reader:
        first = await reader.readline()
        if b" 200 " in first:
            await asyncio.sleep(STALL_SECONDS)
        return _judge(first + await reader.read(), call.num_tokens)


async def leave_running(call: Call) -> Ending:
    async with _send(call, stream=True) as reader:
        first = await reader.readline()
        if b" 200 " in first:
            return Ending.LEFT_RUNNING
        return _judge(first + await reader.read(), call.num_tokens)


async def leave_unanswered(call: Call) -> Ending:
    async with _send(call):
        await asyncio.sleep(call.num_tokens / 500)
    return Ending.LEFT_UNANSWERED


def _call_grpc(call: Call, leaves: bool) -> Ending:
    sampling = {"max_tokens": call.num_tokens, "ignore_eos": True}
    request = {"tokens": {"ids": call.prompt}, "sampling": sampling}
    stream = grpc_client(call.server).start("GenerateStream", request, request_id=call.id)
    try:
        messages = [next(stream)]
    except grpc.RpcError:
        assert stream.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, stream.details()
        return Ending.REFUSED
    if leaves:
        stream.cancel()
        return Ending.LEFT_RUNNING
    choices = [choice for message in (*messages, *stream) for choice in message.choices]
    assert [choice for choice in choices if choice.finish_reason] == choices[-1:]
    assert sum(len(choice.token_ids) for choice in choices) == call.num_tokens
    return Ending.WHOLE


async def read_grpc(call: Call) -> Ending:
    return await asyncio.to_thread(_call_grpc, call, leaves=False)


async def leave_grpc(call: Call) -> Ending:
    return await asyncio.to_thread(_call_grpc, call, leaves=True)


# With their weights.
CLIENTS: dict[Callable[[Call], Awaitable[Ending]], int] = {
    read_stream: 8,
    read_reply: 3,
    read_slowly: 1,
    stall: 1,
    leave_running: 2,
    leave_unanswered: 2,
    read_grpc: 2,
    leave_grpc: 1,
}
