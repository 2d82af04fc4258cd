"""Adapters across workers: loading at run time, placement, and streams that outlive a worker."""

import json
from pathlib import Path

import pytest

from tests.e2e.lora_test import CONFIGS, load
from tests.support.adapters import write_adapter
from tests.support.clients import grpcurl, post
from tests.support.cluster import (
    Cluster,
    blocks,
    kill,
    small_worker,
    start_cluster,
    terminate,
    write_random_model,
)
from tests.support.server import wait_until
from tests.support.streams import assert_as_undisturbed, complete, random_tokens, running, sampled

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = write_random_model(tmp_path_factory.mktemp("model"), seed=0)
    for name in ("all", "default"):
        write_adapter(load(folder), folder / "adapters" / name, **CONFIGS[name])
    return folder


def names(cluster: Cluster) -> dict[str, str | None]:
    models = cluster.router.http.get("/v1/models").json()["data"]
    return {model["id"]: model.get("parent") for model in models}


def test_an_adapter_and_its_streams_outlive_every_worker(model: Path) -> None:
    spec = small_worker(model, "--lora-dir", model / "adapters")
    with start_cluster([spec, spec], "--outage-timeout", 60, num_started=1) as cluster:
        router = cluster.router
        assert post(router, LOAD, lora_name="mine", lora_path="all") == {"num_workers": 1}
        assert names(cluster) == {"test": None, "mine": "test"}
        assert post(router, "/v1/completions", model="mine", prompt="a")["model"] == "mine"

        request = sampled(random_tokens(300, 0), None)
        with running(router, [request | {"model": "mine"}, request]) as streams:
            cluster.start_workers(1)
            terminate(cluster.workers[0])
            assert cluster.handoffs(result="moved") == 2
            assert blocks(cluster.workers[1], "received") >= 2 * (300 // 16)
            kill(cluster.workers[1])
            cluster.start_workers(0)
            streams[0].wait_for_tokens(8)
        assert streams[0].result()[0].logprobs[0] != streams[1].result()[0].logprobs[0]
        for stream in streams:
            assert_as_undisturbed(router, stream)

        with running(router, [request | {"model": "mine"}]) as (stream,):
            post(router, UNLOAD, lora_name="mine")
            assert router.http.post("/v1/completions", json=stream.request).status_code == 404
            stream.wait_for_tokens(8)
        assert router.http.post(UNLOAD, json={"lora_name": "mine"}).status_code == 404
        cluster.start_workers(1)
        assert names(cluster) == {"test": None}
        cluster.wait_until_all_is_free()


def test_requests_go_where_their_adapter_is_on_the_device(model: Path) -> None:
    def on_device() -> list[list[str]]:
        status = json.loads(grpcurl(cluster.router, "baton.v1.Admin/GetStatus"))
        lists = [worker.get("adapters", []) for worker in status["workers"]]
        return sorted([a["name"] for a in adapters if a.get("on_device")] for adapters in lists)

    listed = ("--lora-modules", f"a={model}/adapters/all", f"b={model}/adapters/default")
    specs = [small_worker(model), *2 * [small_worker(model, *listed)]]
    with start_cluster(specs) as cluster:
        for seed, name in enumerate("abbabaab"):
            complete(cluster.router, sampled(random_tokens(40, seed), 2) | {"model": name})
        assert on_device() == [[], ["a"], ["b"]]


def test_a_load_that_fails_on_one_worker_is_undone(model: Path) -> None:
    folder = ("--lora-dir", model / "adapters")
    specs = [small_worker(model, *folder), small_worker(model, *folder, "--max-lora-rank", 4)]
    with start_cluster(specs) as cluster:

        def refusal(name: str, path: str) -> str:
            response = cluster.router.http.post(LOAD, json={"lora_name": name, "lora_path": path})
            assert response.status_code == 400
            return str(response.json()["error"]["message"])

        assert f"worker {cluster.workers[1].grpc_target} cannot load" in refusal("mine", "all")
        assert names(cluster) == {"test": None}

        data = ["-d", json.dumps({"name": "mine", "path": "default"})]
        reply = grpcurl(cluster.router, "baton.v1.Admin/LoadAdapter", flags=data)
        assert json.loads(reply) == {"num_workers": 2}
        kill(cluster.workers[1])
        wait_until(lambda: cluster.router.metric("baton_num_workers") == 1, "the loss")
        assert "unload it first" in refusal("mine", "all")
        assert "is the name of a model" in refusal("test", "all")
        assert "printable ASCII" in refusal("a\nb", "all")
        assert names(cluster) == {"test": None, "mine": "test"}
