"""The router's own cost: CPU time per streamed token, and the speed of its tokenizer.

Every figure is CPU time of the whole router process, in user and kernel mode, so a busy host
changes it little.
"""

import contextlib
import ctypes
import json
import os
import re
import selectors
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.commands import output_of
from tests.support.server import (
    CHAT_MODEL,
    REQUEST_SECONDS,
    Server,
    find_model,
    raise_open_file_limit,
    start,
    wait_until,
    write_dummy_model,
)

STREAMS = 1000
OUTPUT_TOKENS = 64
# Of those, the steps that are timed while every stream is open.
TIMED_STEPS = 24
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    cpu_seconds: float
    tokens: float

    def microseconds_per_token_since(self, earlier: "Sample") -> float:
        return 1e6 * (self.cpu_seconds - earlier.cpu_seconds) / (self.tokens - earlier.tokens)


def cpu_seconds(server: Server) -> float:
    """From the process's own clock, since /proc counts in hundredths of a second."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def sample(router: Server) -> Sample:
    return Sample(cpu_seconds(router), router.metric("baton_generation_tokens_total"))


@contextlib.contextmanager
def start_router(tokenizer: Path) -> Iterator[Server]:
    """Its worker has a real vocabulary on one thread, and so takes longer over a step than the
    router and the client do. Otherwise tokens would pile up and share events."""
    with tempfile.TemporaryDirectory() as folder:
        vocab_size = json.loads((tokenizer / "config.json").read_text())["vocab_size"]
        model = write_dummy_model(
            Path(folder),
            vocab_size=vocab_size,
            hidden_size=64,
            num_attention_heads=1,
            num_hidden_layers=1,
        )
        for file in tokenizer.glob("tokenizer*.json"):
            shutil.copy(file, model)
        flags = ["--load-format=dummy", "--device=cpu", "--threads=1", "--max-model-len=128"]
        flags += [f"--max-num-seqs={STREAMS}", f"--max-num-batched-tokens={16 * STREAMS}"]
        with (
            start("worker", model, *flags, f"--kv-cache-tokens={128 * STREAMS}") as worker,
            start("router", "--worker", worker.grpc_target, "--tokenizer-threads=1") as router,
        ):
            wait_until(lambda: router.http.get("/ready").is_success, "the worker to attach")
            yield router


def stream_over_grpc(router: Server) -> int:
    """Returns the number of messages that had tokens. All the streams share one connection."""
    flags = [f"--num-prompts={STREAMS}", "--input-len=4", f"--output-len={OUTPUT_TOKENS}"]
    report = json.loads(output_of("bench", f"--target={router.grpc_target}", *flags, "--json"))
    return int(report["gap_between_outputs_ms"]["count"] + report["completed"])


def stream_over_sse(router: Server) -> int:
    """Returns the number of writes that had an event. Each stream has a connection of its own."""
    address = urlsplit(router.url)
    replies: list[bytearray] = []
    with selectors.DefaultSelector() as selector:
        for index in range(STREAMS):
            request = {"prompt": f"Story {index}", "max_tokens": OUTPUT_TOKENS, "temperature": 0}
            body = json.dumps(request | {"ignore_eos": True, "stream": True})
            head = "POST /v1/completions HTTP/1.1\r\nHost: baton\r\nConnection: close\r\n"
            connection = socket.create_connection((address.hostname, address.port or 80))
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            replies.append(bytearray())
            selector.register(connection, selectors.EVENT_READ, (connection, replies[-1]))
        while selector.get_map():
            ready = selector.select(REQUEST_SECONDS)
            if not ready:
                raise TimeoutError("the streams have stalled")
            for key, _ in ready:
                connection, reply = key.data
                if data := connection.recv(1 << 16):
                    reply += data
                else:
                    selector.unregister(connection)
                    connection.close()
    for reply in replies:
        if b'"finish_reason":"length"' not in reply:
            raise RuntimeError(f"a stream did not finish: {reply[-300:]!r}")
    # Each write is one chunk, whose size is on the line before.
    return sum(reply.count(b"\r\ndata: {") for reply in replies)


def poll_until(condition: Callable[[], bool], client: Future[int]) -> None:
    """Seldom, since the router pays for each look at its metrics."""
    while not condition():
        if client.done():
            client.result()
            raise RuntimeError(f"{STREAMS} streams were not open for {TIMED_STEPS} steps")
        time.sleep(POLL_SECONDS)


def measure_streams(router: Server, name: str, stream: Callable[[Server], int]) -> None:
    def all_are_open() -> bool:
        return router.metric("baton_num_requests_running") == STREAMS

    with ThreadPoolExecutor(1) as pool:
        before = sample(router)
        client = pool.submit(stream, router)
        poll_until(all_are_open, client)
        first = sample(router)
        poll_until(lambda: sample(router).tokens >= first.tokens + TIMED_STEPS * STREAMS, client)
        last = sample(router)
        poll_until(all_are_open, client)
        events = client.result()
    after = sample(router)
    print(
        f"router, {STREAMS} {name} streams: {last.microseconds_per_token_since(first):.1f} us of "
        f"CPU a token, with {STREAMS * OUTPUT_TOKENS / events:.2f} tokens an event"
    )
    print(
        f"  with the start and end of requests of {OUTPUT_TOKENS} tokens: "
        f"{after.microseconds_per_token_since(before):.1f} us"
    )


def measure_tokenizer(router: Server, tokenizer: Path, text: str) -> None:
    """Each side sees each article once. Baton's time includes HTTP and JSON; `tokenizers` takes its
    fastest path, which leaves out offsets."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import tokenizers

    articles = [part for part in re.split(r"(?m)^(?= = [^=].* = $)", text) if part.strip()]
    reference = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    started = time.process_time()
    encodings = reference.encode_batch_fast(articles)
    theirs = time.process_time() - started

    started = cpu_seconds(router)
    replies = [router.http.post("/tokenize", json={"prompt": article}) for article in articles]
    ours = cpu_seconds(router) - started
    if [reply.json()["tokens"] for reply in replies] != [encoding.ids for encoding in encodings]:
        raise RuntimeError("the two tokenizers disagree")

    megabytes = sum(len(article.encode()) for article in articles) / 1e6
    print(
        f"tokenizing {len(articles)} articles, {megabytes:.2f} MB: {megabytes / ours:.1f} MB/s of "
        f"CPU time; tokenizers {tokenizers.__version__}: {megabytes / theirs:.1f} MB/s; "
        f"{theirs / ours:.1f}x"
    )


def run() -> None:
    # The usual limit of 1,024 descriptors is too close to the number of streams.
    raise_open_file_limit()
    tokenizer = find_model(CHAT_MODEL)
    with start_router(tokenizer) as router:
        measure_streams(router, "gRPC", stream_over_grpc)
        measure_streams(router, "SSE", stream_over_sse)
        if data := os.environ.get("BATON_TEST_DATA"):
            text = Path(data, "wikitext-2-valid.txt").read_text(encoding="utf-8")
            measure_tokenizer(router, tokenizer, text)
        else:
            print("the tokenizer is not measured, since BATON_TEST_DATA is unset")
