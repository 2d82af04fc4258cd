"""Speculative decoding changes how many steps a request takes, and nothing that a client sees."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.cluster import (
    kill,
    small_worker,
    start_cluster,
    terminate,
    write_random_model,
)
from tests.support.commands import error_of
from tests.support.server import CHAT_MODEL, Server, device, find_model, serve
from tests.support.streams import (
    Json,
    assert_as_undisturbed,
    complete,
    random_tokens,
    running,
    sampled,
)

FLAGS = ("--deterministic", "--max-model-len", 256, "--kv-cache-tokens", 1024)
LINE = "The keeper rowed to the village every Saturday for bread, oil and letters.\n"
QUOTING = sampled(3 * LINE + "The keeper", 24)


def speculation(**config: object) -> tuple[str, str]:
    return "--speculative-config", json.dumps({"num_speculative_tokens": 5} | config)


def accepted(server: Server) -> float:
    return server.metric("baton_spec_decode_num_accepted_tokens_total")


@pytest.fixture(scope="module")
def plain() -> Iterator[Server]:
    with serve(find_model(CHAT_MODEL), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def ngram() -> Iterator[Server]:
    with serve(find_model(CHAT_MODEL), *FLAGS, *speculation(method="ngram")) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.6, "top_p": 0.95, "n": 2, "frequency_penalty": 0.1},
        {"temperature": 0, "stop": " for bread"},
    ],
    ids=["greedy", "sampled", "stop string"],
)
def test_a_real_model_gives_the_same_bytes(plain: Server, ngram: Server, fields: Json) -> None:
    before = accepted(ngram)
    assert complete(ngram, QUOTING | fields).choices == complete(plain, QUOTING | fields).choices
    assert accepted(ngram) > before
    assert accepted(plain) == 0


def test_the_metrics_add_up(ngram: Server) -> None:
    def counts() -> list[float]:
        ngram.wait_for_metric("baton_kv_cache_usage_perc", 0)
        return [accepted(ngram), ngram.metric("baton_worker_steps_total")]

    before = counts()
    complete(ngram, QUOTING | {"temperature": 0})
    gained, steps = (now - then for now, then in zip(counts(), before, strict=True))
    assert gained + steps == QUOTING["max_tokens"]
    assert gained > steps
    by_position = "baton_spec_decode_num_accepted_tokens_per_pos_total"
    assert ngram.metric(by_position) == accepted(ngram)
    assert ngram.metric(by_position, position="4") > 0
    drafts = ngram.metric("baton_spec_decode_num_drafts_total")
    assert accepted(ngram) <= ngram.metric("baton_spec_decode_num_draft_tokens_total") <= 5 * drafts


def test_a_stream_moves_between_workers_that_draft_in_different_ways(tmp_path: Path) -> None:
    model = write_random_model(tmp_path / "model", seed=1)
    draft = write_random_model(tmp_path / "draft", seed=2, num_layers=1, hidden_size=16)
    workers = [
        small_worker(model, *speculation(method="ngram")),
        small_worker(model, *speculation(model=str(draft))),
        small_worker(model),
    ]
    request = sampled(random_tokens(50, seed=0), None) | {"logit_bias": {"7": 50, "8": 47}}
    with start_cluster(workers, "--worker-timeout", 600, num_started=1) as cluster:
        with running(cluster.router, [request]) as (stream,):
            for index, end in enumerate((terminate, kill)):
                stream.wait_for_tokens(60)
                assert accepted(cluster.workers[index]) > 0
                cluster.start_successor(index)
                end(cluster.workers[index])
            stream.wait_for_tokens(20)
        assert cluster.handoffs(kind="drain", result="moved") == 1
        assert cluster.failovers() == 1
        assert_as_undisturbed(cluster.router, stream)
        cluster.wait_until_all_is_free()


@pytest.mark.skipif(device() != "cpu", reason="needs two GPUs")
def test_a_group_checks_the_drafts_of_a_model_on_its_first_rank(tmp_path: Path) -> None:
    model = write_random_model(tmp_path / "model", seed=1)
    draft = write_random_model(tmp_path / "draft", seed=2, num_layers=1, hidden_size=16)
    flags = (*FLAGS, "--tensor-parallel-size", 2)
    request = sampled(random_tokens(20, seed=0), 60) | {"logit_bias": {"7": 50, "8": 49}}
    with serve(model, *flags) as server:
        expected = complete(server, request).choices
    with serve(model, *flags, *speculation(model=str(draft))) as server:
        assert complete(server, request).choices == expected
        assert accepted(server) > 0


def test_a_bad_config_is_refused_before_the_model_is_fetched(dummy_model: Path) -> None:
    assert "not eagle" in error_of("serve", "no/such-model", *speculation(method="eagle"))
    error = error_of("serve", dummy_model, "--load-format", "dummy", *speculation(model="./none"))
    assert "the draft model of --speculative-config" in error
