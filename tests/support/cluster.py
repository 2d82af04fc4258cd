"""A router and its workers as separate processes, which a test may stop and replace one by one.

Needs only the standard library and httpx, so it also runs on a bare GPU host.
"""

import contextlib
import json
import math
import random
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.commands import output_of
from tests.support.server import (
    STOP_SECONDS,
    Argument,
    Server,
    device,
    start,
    wait_until,
    write_dummy_model,
)
from tests.support.streams import Json

BLOCK_SIZE = 16
# A hand-off leaves up to two whole blocks, and the partial one, to be computed again.
MAX_TAIL_TOKENS = 3 * BLOCK_SIZE

LOOPBACK = "127.0.0.1"
# Below the ports that the system hands out, so that none is taken while its worker is down.
_WORKER_PORTS = range(10000, 16000)
_BFLOAT16_ONE = b"\x80\x3f"


@dataclass(frozen=True)
class WorkerSpec:
    model: Path
    flags: Sequence[Argument] = ()
    host: str = LOOPBACK
    launcher: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)


def small_worker(model: Path, *flags: Argument, kv_cache_tokens: int = 32768) -> WorkerSpec:
    """A deterministic worker, several of which can share two cores or one GPU."""
    small = ("--threads", 1, "--max-num-seqs", 64, "--handoff-buffer-mb", 4)
    same = ("--deterministic", "--served-model-name", "test")
    return WorkerSpec(model, (*small, *same, "--kv-cache-tokens", kv_cache_tokens, *flags))


def write_random_model(
    folder: Path,
    seed: int,
    heads: int = 2,
    kv_heads: int = 2,
    num_layers: int | None = None,
    hidden_size: int = 128,
    vocab_size: int = 1 << 16,
) -> Path:
    """A tiny Llama checkpoint, which computes prompts at once but decodes slowly enough to catch.

    On the CPU its large vocabulary sets the pace, and on a GPU its depth.
    """
    head_dim = 64
    num_layers = num_layers or (2 if device() == "cpu" else 32)
    write_dummy_model(
        folder,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=hidden_size,
        num_hidden_layers=num_layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    shapes = {"embed_tokens": [vocab_size, hidden_size], "norm": [hidden_size]}
    for layer in range(num_layers):
        for name in ("input", "post_attention"):
            shapes[f"layers.{layer}.{name}_layernorm"] = [hidden_size]
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            shapes[f"layers.{layer}.self_attn.{name}_proj"] = [count * head_dim, hidden_size]
        shapes[f"layers.{layer}.self_attn.o_proj"] = [hidden_size, heads * head_dim]
        for name in ("gate", "up", "down"):
            shapes[f"layers.{layer}.mlp.{name}_proj"] = [hidden_size, hidden_size]

    rng, header, data = random.Random(seed), {}, bytearray()
    # As the high byte of a bfloat16, these give any sign and a size between 1/32 and 1/8.
    high_bytes = bytes(byte & 0x80 | 0x3D for byte in range(256))
    for name, shape in shapes.items():
        tensor = bytearray(rng.randbytes(2 * math.prod(shape)))
        tensor[1::2] = tensor[1::2].translate(high_bytes)
        if len(shape) == 1:
            tensor[:] = _BFLOAT16_ONE * hidden_size
        offsets = [len(data), len(data) + len(tensor)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += tensor
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def _free_ports(count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().choice(_WORKER_PORTS)
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.add(port)
    return list(ports)


def is_alive(server: Server) -> bool:
    return server.process.poll() is None


def terminate(worker: Server) -> None:
    """Sends SIGTERM, and waits for the clean exit."""
    worker.process.terminate()
    assert worker.process.wait(STOP_SECONDS) == 0


def kill(worker: Server) -> None:
    worker.process.kill()
    worker.process.wait()


@contextlib.contextmanager
def paused(*workers: Server) -> Iterator[None]:
    for worker in workers:
        worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            worker.process.send_signal(signal.SIGCONT)


class Cluster:
    """The router knows one address for each spec, whether or not a worker runs there."""

    def __init__(
        self, stack: contextlib.ExitStack, specs: Sequence[WorkerSpec], *router_flags: Argument
    ) -> None:
        self._specs = specs
        self._ports = _free_ports(len(specs))
        addresses = [f"{spec.host}:{port}" for spec, port in zip(specs, self._ports, strict=True)]
        self.router = stack.enter_context(start("router", *router_flags, "--worker", *addresses))
        self._lifetimes = [stack.enter_context(contextlib.ExitStack()) for _ in specs]
        self.workers: dict[int, Server] = {}  # By the index of their spec.

    def start_workers(self, *indexes: int) -> None:
        """Starts them side by side, in place of any that ran there, and waits for the router."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._start_worker, indexes))
        self.wait_for_workers(len(self.live_workers()))

    def start_successor(self, index: int) -> None:
        """Holds a worker still while the next one starts, so its streams last on any device.

        The router needs a --worker-timeout longer than a start.
        """
        with paused(self.workers[index]):
            self.start_workers(index + 1)

    def live_workers(self) -> list[Server]:
        return [worker for _, worker in sorted(self.workers.items()) if is_alive(worker)]

    def wait_for_workers(self, count: int) -> None:
        def attached() -> float:
            with contextlib.suppress(KeyError):
                return self.router.metric("baton_num_workers")
            return 0

        wait_until(lambda: attached() == count, f"the router to have {count} workers")

    def wait_until_all_is_free(self) -> None:
        """Fails if a request, a sequence, a lease or a KV block is still held anywhere."""
        for worker in self.live_workers():
            for gauge in ("num_seqs_running", "num_seqs_waiting", "num_handoffs"):
                worker.wait_for_metric(f"baton_worker_{gauge}", 0)
            worker.wait_for_metric("baton_kv_cache_usage_perc", 0)
        for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            self.router.wait_for_metric(f"baton_{gauge}", 0)

    def handoffs(self, **labels: str) -> int:
        return int(self.router.metric("baton_handoffs_total", **labels))

    def wait_for_handoffs(self, count: int, **labels: str) -> None:
        wait_until(lambda: self.handoffs(**labels) >= count, f"{count} hand-offs with {labels}")

    def failovers(self) -> int:
        return int(self.router.metric("baton_failovers_total"))

    def status(self, worker: Server) -> Json:
        """Its entry in `baton status --json`."""
        status = json.loads(output_of("status", "--json", "--target", self.router.grpc_target))
        (entry,) = (entry for entry in status["workers"] if entry["address"] == worker.grpc_target)
        return dict(entry)

    def _start_worker(self, index: int) -> None:
        spec, lifetime = self._specs[index], self._lifetimes[index]
        lifetime.close()
        flags = [] if "--device" in spec.flags else ["--device", device()]
        flags += ["--host", spec.host, "--grpc-port", str(self._ports[index])]
        worker = lifetime.enter_context(
            start("worker", spec.model, *flags, *spec.flags, env=spec.env, launcher=spec.launcher)
        )
        # A frozen worker would not see the signal that ends it.
        lifetime.callback(worker.process.send_signal, signal.SIGCONT)
        self.workers[index] = worker


@contextlib.contextmanager
def start_cluster(
    specs: Sequence[WorkerSpec], *router_flags: Argument, num_started: int | None = None
) -> Iterator[Cluster]:
    """A router with all of its workers attached, or only the first `num_started`."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, specs, *router_flags)
        cluster.start_workers(*range(len(specs))[:num_started])
        yield cluster


def prefill_tokens(worker: Server) -> int:
    """Tokens that it has computed other than by decoding."""
    return int(worker.metric("baton_worker_prefill_tokens_total"))


def blocks(worker: Server, verb: str) -> int:
    """KV blocks that it has "sent", "received", "spilled" or "restored"."""
    return int(worker.metric(f"baton_kv_blocks_{verb}_total"))
