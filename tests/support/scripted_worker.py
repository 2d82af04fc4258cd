"""A worker without a model, which says what a test tells it to. A real router attaches to it."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.support.server import REPOSITORY, REQUEST_SECONDS


@functools.cache
def _descriptors() -> Any:
    with tempfile.NamedTemporaryFile() as file:
        command = [str(Path(sys.executable).with_name("grpcurl")), "-protoset-out", file.name]
        command += ["-import-path", str(REPOSITORY / "proto"), "-proto", "baton/v1/worker.proto"]
        subprocess.check_output([*command, "describe"], timeout=REQUEST_SECONDS)
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(file.name).read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    for descriptor in files:
        pool.Add(descriptor)
    return pool


def _message_type(name: str) -> Any:
    descriptor = _descriptors().FindMessageTypeByName(f"baton.v1.{name}")
    return message_factory.GetMessageClass(descriptor)


@dataclass
class ScriptedWorker:
    card: dict[str, Any]  # The fields of a ModelCard.
    address: str = ""
    # Every sequence's output, which must end with a stop token.
    script: list[int] = field(default_factory=list)
    tokens_per_step: int = 1
    # If set, the worker ends its stream once, when a sequence has this many tokens.
    fail_at: int | None = None
    last_prompt: list[int] = field(default_factory=list)

    def attach(self, messages: Iterator[Any], _context: object) -> Iterator[Any]:
        reply = _message_type("WorkerMessage")
        sizes = {"max_num_seqs": 8, "block_size": 16, "num_blocks": 4096}
        yield reply(hello={"worker_id": uuid.uuid4().hex, "model": self.card, **sizes})
        for message in messages:
            if message.ping:
                yield reply(pong={})
            for submit in message.submits:
                self.last_prompt = submit.token_ids[: submit.num_prompt_tokens]
                tokens = self.script[: submit.max_tokens]
                reason = "STOP" if tokens == self.script else "LENGTH"
                num_known = len(submit.token_ids) - submit.num_prompt_tokens
                for begin in range(num_known, len(tokens), self.tokens_per_step):
                    if begin == self.fail_at:
                        self.fail_at = None
                        return
                    end = begin + self.tokens_per_step
                    output = {"sequence_id": submit.sequence_id, "token_ids": tokens[begin:end]}
                    if end >= len(tokens):
                        output["finish_reason"] = f"FINISH_REASON_{reason}"
                    yield reply(report={"outputs": [output]})


@contextlib.contextmanager
def scripted_worker(**card: object) -> Iterator[ScriptedWorker]:
    worker = ScriptedWorker(card)
    attach = grpc.stream_stream_rpc_method_handler(
        worker.attach,
        _message_type("RouterMessage").FromString,
        _message_type("WorkerMessage").SerializeToString,
    )
    handler = grpc.method_handlers_generic_handler("baton.v1.Worker", {"Attach": attach})
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    worker.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield worker
    finally:
        server.stop(grace=None).wait()
