"""Streamed completions that are read in the background, while a test disturbs their server.

Needs only the standard library and httpx, so it also runs on a bare GPU host.
"""

import contextlib
import itertools
import json
import random
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tests.support.server import REQUEST_SECONDS, Server, wait_until

Json = dict[str, Any]

# All but skew, whose draws tests can predict only as a distribution.
EVERY_SAMPLER: Json = {
    "dry_multiplier": 0.8,
    "repetition_penalty": 1.02,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.2,
    "no_repeat_ngram_size": 4,
    "dynatemp_min": 1.0,
    "dynatemp_max": 3.0,
    "dynatemp_exponent": 0.8,
    "nsigma": 7.0,
    "top_k": 200,
    "top_p": 0.99,
    "top_a": 0.02,
    "min_p": 0.005,
    "tfs": 0.995,
    "eta_cutoff": 0.002,
    "epsilon_cutoff": 0.001,
    "typical_p": 0.97,
    "smoothing_factor": 0.3,
    "xtc_probability": 0.5,
    "mirostat_mode": 2,
    "mirostat_tau": 3.0,
    "mirostat_eta": 0.3,
    "custom_token_bans": [ord("b")],
}


@dataclass
class Choice:
    """All of a choice that must not depend on how it was served."""

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[str, float]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    def extend(self, delta: Json) -> None:
        assert self.finish_reason is None, f"output after the end of a choice: {delta}"
        logprobs = delta.get("logprobs") or {}
        self.logprobs += logprobs.get("token_logprobs") or []
        self.top_logprobs += logprobs.get("top_logprobs") or []
        self.text += delta["text"]
        self.token_ids += delta.get("token_ids") or []
        self.finish_reason = delta["finish_reason"]
        self.stop_reason = delta.get("stop_reason")


class Stream:
    """One request to /v1/completions. It is sent at once, and read by a thread of its own."""

    def __init__(self, server: Server, request: Json) -> None:
        self.request = request
        self.choices = [Choice() for _ in range(request.get("n", 1))]
        self.usage: Json = {}
        self._times = [time.perf_counter()]  # Of the request, and then of each output.
        self._error: Exception | None = None
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._read, args=(server,), daemon=True)
        self._thread.start()

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    @property
    def time_to_first_token(self) -> float:
        return self._times[1] - self._times[0]

    def gaps(self, since: float = 0) -> list[float]:
        """The seconds before each output but the first, from a time.perf_counter() on."""
        pairs = itertools.pairwise(self._times[1:])
        return [later - earlier for earlier, later in pairs if later >= since]

    def wait_for_tokens(self, count: int = 1) -> None:
        """Waits for `count` more tokens. The stream must not end before them."""
        goal = self.num_tokens + count
        wait_until(lambda: self.num_tokens >= goal or self.has_ended, "tokens", REQUEST_SECONDS)
        if self.num_tokens < goal:
            self.result()
            raise AssertionError(f"the stream ended after only {self.num_tokens} tokens")

    def result(self) -> list[Choice]:
        """Waits for the end. Raises unless it was a proper one, or a cancellation."""
        self._thread.join()
        if self._error:
            raise self._error
        return self.choices

    def cancel(self) -> None:
        """Closes the connection at the next output."""
        self._cancelled.set()

    def _read(self, server: Server) -> None:
        options = {
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        try:
            with server.http.stream(
                "POST", "/v1/completions", json=self.request | options
            ) as reply:
                assert reply.is_success, reply.read()
                self._read_events(reply.iter_lines())
        except Exception as error:
            self._error = error

    def _read_events(self, lines: Iterable[str]) -> None:
        for data in (line.removeprefix("data: ") for line in lines if line):
            if self._cancelled.is_set():
                return
            if data == "[DONE]":
                assert all(choice.finish_reason for choice in self.choices), self.choices
                assert self.usage["completion_tokens"] == self.num_tokens, self.usage
                return
            event = json.loads(data)
            assert "error" not in event, event
            self.usage = event.get("usage") or self.usage
            for delta in event["choices"]:
                self._times.append(time.perf_counter())
                self.choices[delta["index"]].extend(delta)
        raise AssertionError("the stream ended without [DONE]")


def complete(server: Server, request: Json) -> Stream:
    """A stream that has been read to its proper end."""
    stream = Stream(server, request)
    stream.result()
    return stream


@contextlib.contextmanager
def running(server: Server, requests: Iterable[Json]) -> Iterator[list[Stream]]:
    """Streams that have all begun. They are cancelled after the block, and must not have failed."""
    streams = [Stream(server, request) for request in requests]
    try:
        wait_until(
            lambda: all(stream.num_tokens or stream.has_ended for stream in streams),
            "the streams to begin",
            REQUEST_SECONDS,
        )
        yield streams
    finally:
        for stream in streams:
            stream.cancel()
    for stream in streams:
        stream.result()


def random_tokens(count: int, seed: int) -> list[int]:
    """Ids that every test model has."""
    return random.Random(seed).choices(range(3, 256), k=count)


def sampled(prompt: str | list[int], max_tokens: int | None) -> Json:
    """A request whose output shows any change in the logits. With None, it fills the context."""
    return {
        "prompt": prompt,
        "max_tokens": max_tokens or 1 << 30,
        "ignore_eos": True,
        "temperature": 0.9,
        "seed": 7,
        "logprobs": 2,
        "return_tokens_as_token_ids": True,
    }


def uncached(request: Json) -> Json:
    """The same request, sharing no KV block with any other."""
    return request | {"cache_salt": uuid.uuid4().hex}


def assert_same_tokens(actual: Choice, expected: Choice) -> None:
    """Compares ids and exact logprobs, as far as the shorter of the two goes."""
    pairs = zip(
        zip(actual.token_ids, actual.logprobs, actual.top_logprobs, strict=True),
        zip(expected.token_ids, expected.logprobs, expected.top_logprobs, strict=True),
        strict=False,
    )
    assert actual.token_ids
    assert expected.token_ids
    for position, (got, wanted) in enumerate(pairs):
        assert got == wanted, f"output token {position} is {got}, not {wanted}"


def assert_as_undisturbed(server: Server, stream: Stream) -> None:
    """Runs a cancelled `sampled` stream again from nothing, and compares all that it had got."""
    (choice,) = stream.result()
    again = uncached(stream.request) | {"max_tokens": len(choice.token_ids)}
    assert_same_tokens(choice, complete(server, again).choices[0])
