"""Workers in network namespaces of their own: KV over TCP, and a link that fails."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.cluster import (
    BLOCK_SIZE,
    MAX_TAIL_TOKENS,
    WorkerSpec,
    blocks,
    prefill_tokens,
    small_worker,
    start_cluster,
    write_random_model,
)
from tests.support.network import Host, Network, NoNamespacesError, private_network
from tests.support.server import device
from tests.support.streams import Stream, random_tokens, running, sampled, uncached

PROMPT_BLOCKS = 40
# Enough for the link to be cut before the end.
OUTPUT_TOKENS = 300 if device() == "cpu" else 1500
TIMEOUT_SECONDS = 2


@pytest.fixture
def network() -> Iterator[Network]:
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(private_network(num_hosts=2))
        except NoNamespacesError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield network


def worker_on(host: Host, model: Path, role: str) -> WorkerSpec:
    spec = small_worker(model, "--role", role, "--handoff-timeout", TIMEOUT_SECONDS)
    # cuda_copy takes blocks between a GPU and the socket.
    env = {"UCX_TLS": "tcp" if device() == "cpu" else "tcp,cuda_copy"}
    return dataclasses.replace(spec, host=host.address, launcher=host.launcher, env=env)


def test_streams_move_over_tcp_and_survive_a_cut_link(network: Network, tmp_path: Path) -> None:
    model = write_random_model(tmp_path, seed=0)
    specs = [
        worker_on(host, model, role)
        for host, role in zip(network.hosts, ("prefill", "decode"), strict=True)
    ]
    prompts = [random_tokens(PROMPT_BLOCKS * BLOCK_SIZE + 5, seed) for seed in range(3)]
    requests = [sampled(prompt, OUTPUT_TOKENS) for prompt in prompts]
    with (
        network.hub.entered(),
        start_cluster(specs, "--worker-timeout", TIMEOUT_SECONDS, num_started=1) as cluster,
    ):
        expected = [stream.result() for stream in [Stream(cluster.router, r) for r in requests]]
        cluster.start_workers(1)
        decode = cluster.workers[1]

        with running(cluster.router, map(uncached, requests[:2])) as streams:
            cluster.wait_for_handoffs(2, kind="split", result="moved")
            decode.wait_for_metric("baton_worker_num_seqs_running", 2)
            assert blocks(decode, "received") >= 2 * PROMPT_BLOCKS
            assert prefill_tokens(decode) <= 2 * MAX_TAIL_TOKENS
            assert "tcp" in cluster.status(decode)["transport"]

            network.cut(1)
            # This one is to be handed to a worker that nobody yet knows to be gone.
            latecomer = Stream(cluster.router, uncached(requests[2]))
            assert [stream.result() for stream in (*streams, latecomer)] == expected
        assert cluster.failovers() == 2

        network.mend(1)
        cluster.wait_for_workers(2)
        cluster.wait_until_all_is_free()
        assert Stream(cluster.router, uncached(requests[0])).result() == expected[0]
        assert cluster.handoffs(kind="split", result="moved") == 3
