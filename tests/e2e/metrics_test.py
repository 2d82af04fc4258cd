"""/metrics, as Prometheus's own client library reads it."""

import re
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import (
    kill,
    small_worker,
    start_cluster,
    terminate,
    write_random_model,
)
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import REPOSITORY, Server, serve, start, wait_until
from tests.support.streams import Stream, random_tokens, running, sampled

# Everything that the format must escape.
AWKWARD_NAME = 'a "model" \\ {é}'


def family_names(server: Server) -> set[str]:
    names = re.findall(r"^# TYPE (\S+)", server.http.get("/metrics").text, re.MULTILINE)
    assert len(names) == len(set(names))
    return set(names)


def complete(server: Server, **fields: object) -> int:
    request = {"prompt": "a" * 40, "max_tokens": 5, "ignore_eos": True} | fields
    return server.http.post("/v1/completions", json=request).status_code


def test_serve_counts_each_thing_once(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS, "--served-model-name", AWKWARD_NAME) as server:
        assert [complete(server) for _ in range(3)] == [200] * 3
        assert complete(server, temperature=-1) == 400
        # The second and third prompts each find two whole blocks of 16 tokens.
        expected = {
            "request_success_total": 3,
            "request_rejected_total": 1,
            "prompt_tokens_total": 120,
            "prompt_tokens_cached_total": 64,
            "generation_tokens_total": 15,
            "worker_generation_tokens_total": 15,
            "prefix_cache_queries_total": 120,
            "prefix_cache_hits_total": 64,
            "time_to_first_token_seconds_count": 3,
            "request_queue_time_seconds_count": 3,
            "e2e_request_latency_seconds_count": 3,
            "num_requests_running": 0,
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0,
            "num_preemptions_total": 0,
        }
        for name, value in expected.items():
            server.wait_for_metric(f"baton_{name}", value)

        response = server.http.get("/metrics")
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        families = list(text_string_to_metric_families(response.text))
        assert all(family.documentation and family.type != "unknown" for family in families)
        models = {sample.labels["model_name"] for family in families for sample in family.samples}
        assert models == {AWKWARD_NAME}


def test_a_refusal_is_counted_once_by_its_reason(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS, "--api-key", "right") as server:
        assert complete(server) == 401
        server.http.headers["Authorization"] = "Bearer right"
        assert server.http.post("/v1/completions", content="{").status_code == 400
        assert complete(server, temperature=-1) == 400
        assert [complete(server, model=name) for name in "abc"] == [404] * 3
        for reason, count in {"unauthorized": 1, "invalid": 2, "unknown_model": 3}.items():
            server.wait_for_metric("baton_request_rejected_total", count, reason=reason)
        assert server.metric("baton_request_rejected_total") == 6
        assert server.metric("baton_request_success_total") == 0
        # What callers send makes no series.
        labels = set(re.findall(r'model_name="(.*?)"', server.http.get("/metrics").text))
        assert labels == {"", server.model}


def test_a_request_that_moves_twice_and_is_cancelled_is_counted_once(tmp_path: Path) -> None:
    worker = small_worker(write_random_model(tmp_path, seed=1))
    with start_cluster([worker] * 3, "--worker-timeout", 600, num_started=1) as cluster:
        router = cluster.router
        requests = [sampled(random_tokens(50, seed), None) | {"n": 2} for seed in range(3)]
        with running(router, requests) as streams:
            for index, end in enumerate((terminate, kill)):
                cluster.start_successor(index)
                end(cluster.workers[index])
                cluster.wait_for_workers(1)
                for stream in streams:
                    stream.wait_for_tokens(20)
        Stream(router, sampled(random_tokens(50, seed=9), 5)).result()
        cluster.wait_until_all_is_free()

        assert cluster.handoffs(kind="drain") >= 6
        assert cluster.failovers() == 3
        assert router.metric("baton_request_success_total", finished_reason="abort") == 3
        for name, value in {
            "request_success_total": 4,
            "request_rejected_total": 0,
            "time_to_first_token_seconds_count": 4,
            "request_queue_time_seconds_count": 4,
            "prompt_tokens_total": 200,
            "e2e_request_latency_seconds_count": 1,
        }.items():
            assert router.metric(f"baton_{name}") == value, name


def test_serve_labels_its_workers_and_answers_despite_a_frozen_one(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS, "--workers", 2) as server:
        for worker in "01":
            assert server.metric("baton_kv_cache_capacity_tokens", worker=worker) == 16384
            assert server.metric("baton_device_memory_bytes", worker=worker) > 0
        frozen = psutil.Process(server.process.pid).children()[0]
        frozen.suspend()
        try:
            server.wait_for_metric("baton_kv_cache_capacity_tokens", 16384)
        finally:
            frozen.resume()


def test_names_are_documented_and_no_count_is_on_both_sides(dummy_model: Path) -> None:
    with (
        start("worker", dummy_model, *DUMMY_FLAGS, "--device", "cpu") as worker,
        start("router", "--worker", worker.grpc_target) as router,
    ):
        wait_until(lambda: family_names(router), "the router to find its worker")
        assert complete(router) == 200
        of_router, of_worker = family_names(router), family_names(worker)
    assert of_router & of_worker == {"baton_kv_cache_usage_perc"}
    manual = (REPOSITORY / "docs/metrics.md").read_text()
    assert of_router | of_worker == set(re.findall(r"^\| `(baton_\w+)`", manual, re.MULTILINE))
