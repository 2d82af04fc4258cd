"""Seeded combinations of features give what a plain run of the same weights gives.

Family, format, ranks and adapter decide the logits, so the plain run has them too, and is held to
transformers. A grammar is part of the request, so the plain run also has that. All else must leave
every token and logprob as it is, to the bit, and counters must show that it has acted.

BATON_COMBINATION_SEEDS=FIRST:COUNT chooses the seeds.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from tests.support.cluster import (
    BLOCK_SIZE,
    Cluster,
    WorkerSpec,
    kill,
    small_worker,
    start_cluster,
    terminate,
)
from tests.support.combinations import (
    ADAPTER,
    END_TOKEN,
    Combination,
    Weights,
    draw,
    speculation_flags,
    write_weights,
)
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of
from tests.support.parity import CPU_TOLERANCE, ON_CPU, ROUNDING_ALLOWANCE, Run, reference_logprobs
from tests.support.quantized_models import rounded_logprobs
from tests.support.server import Argument, Server, device, serve, write_dummy_model
from tests.support.streams import (
    EVERY_SAMPLER,
    Choice,
    Json,
    Stream,
    assert_same_tokens,
    random_tokens,
    sampled,
)
from tests.support.tiny_models import TINY_MODELS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEFAULT_SEEDS = "0:7"
SHARED_PREFIX = random_tokens(40, seed=0)
MAX_PROMPT_TOKENS = 5 * BLOCK_SIZE
# A tiny model may finish before its sequences can move. It then gets more to write.
OUTPUT_LENGTHS = [112, 448, 1792, 3584]
# One rank on a GPU needs more. Two that share it take turns, and are no faster than a CPU.
LONE_GPU_OUTPUT_LENGTHS = [896, 3584]
NUM_SCORED_TOKENS = 48
# Each byte is a token, and the lengths above are whole numbers of these.
WORD = "([ab]{2}[01],)"
# Leaves so few tokens in play that drafters can guess them.
PREDICTABLE = {"logit_bias": {ord("a"): 60, ord("0"): 45, ord("b"): 45}}
# A GPU writes faster than Python reads, so all of a stream may have to wait in the router.
ROUTER_FLAGS = ("--worker-timeout", 60, "--max-stream-buffer-bytes", 64 << 20)
ENVIRONMENT = {"BATON_SHARE_GPU": "1"}


def seeds(text: str) -> range:
    first, count = map(int, text.split(":"))
    return range(first, first + count)


def make_requests(combination: Combination, length: int) -> list[Json]:
    """Requests with and without the adapter and the grammar, to share the batches."""
    tuned = {"model": ADAPTER} if combination.adapter else {}

    def grammar(repeat: str, min_tokens: int) -> Json:
        fields = {"guided_regex": WORD + repeat, "ignore_eos": False, "min_tokens": min_tokens}
        return fields if combination.grammar else {}

    variants = [
        PREDICTABLE | tuned | grammar("+", length),
        PREDICTABLE | {"temperature": 0},
        {"n": 2, "top_p": 0.95, "frequency_penalty": 0.2} | tuned,
        EVERY_SAMPLER | {"custom_token_bans": []},
        PREDICTABLE | grammar("{20}", 0),
        {"temperature": 0, "repetition_penalty": 1.3} | tuned | grammar("+", length),
    ]
    return [
        sampled(SHARED_PREFIX + random_tokens(1 + 7 * index, seed=1 + index), length)
        | {"model": "test", "seed": index}
        | fields
        for index, fields in enumerate(variants)
    ]


def make_worker(
    combination: Combination, weights: Weights, *flags: Argument, length: int, is_tight: bool
) -> WorkerSpec:
    """The cache of a tight one holds one sequence at its longest."""
    context = MAX_PROMPT_TOKENS + length
    flags += ("--tensor-parallel-size", combination.ranks, "--max-model-len", context)
    flags += () if ON_CPU else ("--dtype", "bfloat16")
    capacity = context * (1 if is_tight else 16)
    spec = small_worker(weights.path, *weights.flags, *flags, kv_cache_tokens=capacity)
    return WorkerSpec(spec.model, spec.flags, env=ENVIRONMENT)


def make_cluster(
    combination: Combination, weights: Weights, folder: Path, length: int
) -> list[WorkerSpec]:
    """The first worker takes the prompts, and only a split or a migration reaches the others."""
    flags = speculation_flags(combination, folder / "draft")
    flags += ["--max-num-batched-tokens", combination.step_tokens]
    flags += [] if combination.prefix_cache else ["--no-enable-prefix-caching"]
    flags += ["--swap-space", 0.05] if combination.preemption == "swap" else []
    roles = ["prefill", "decode"] if combination.split else ["both"]
    roles += ["decode"] if combination.migration else []
    is_tight = combination.preemption is not None
    return [
        make_worker(combination, weights, *flags, "--role", role, length=length, is_tight=is_tight)
        for role in roles
    ]


def find_victim(cluster: Cluster, streams: list[Stream], split: bool) -> Server:
    """A worker that is decoding, as soon as there is one, unless the streams end first."""
    candidates = cluster.live_workers()[1:] if split else [cluster.workers[0]]
    while not all(stream.has_ended for stream in streams):
        for worker in candidates:
            if worker.metric("baton_worker_generation_tokens_total") > len(streams):
                return worker
        time.sleep(0.001)
    return candidates[0]


def count_actions(cluster: Cluster) -> dict[str, float]:
    """By feature, or its setting. A worker that has gone no longer counts."""

    def over_workers(name: str) -> float:
        return sum(worker.metric(name) for worker in cluster.live_workers())

    def moved_bytes(kind: str) -> float:
        has_moved = cluster.handoffs(kind=kind, result="moved") > 0
        return has_moved * cluster.router.metric("baton_handoff_bytes_total", kind=kind)

    preemptions = over_workers("baton_num_preemptions_total")
    return {
        "speculation": over_workers("baton_spec_decode_num_accepted_tokens_total"),
        "prefix_cache": over_workers("baton_prefix_cache_hits_total")
        + cluster.router.metric("baton_prompt_tokens_cached_total"),
        "recompute": preemptions,
        "swap": min(preemptions, over_workers("baton_kv_blocks_restored_total")),
        "split": moved_bytes("split"),
        "drain": moved_bytes("drain"),
        "crash": cluster.failovers(),
    }


def idle_features(combination: Combination, actions: dict[str, float]) -> list[str]:
    """Those that were drawn and have not acted."""
    drawn = [
        name for name in ("speculation", "prefix_cache", "split") if getattr(combination, name)
    ]
    drawn += [name for name in (combination.preemption, combination.migration) if name]
    return [name for name in drawn if actions[name] == 0]


def run_combined(
    combination: Combination, specs: list[WorkerSpec], requests: list[Json]
) -> tuple[list[list[Choice]], dict[str, float]]:
    with start_cluster(specs, *ROUTER_FLAGS) as cluster:
        streams = [Stream(cluster.router, request) for request in requests]
        if combination.migration:
            end = terminate if combination.migration == "drain" else kill
            end(find_victim(cluster, streams, combination.split))
        outputs = [stream.result() for stream in streams]
        cluster.wait_until_all_is_free()
        for worker in cluster.live_workers():
            assert cluster.status(worker)["device"].startswith("2 x ") == (combination.ranks == 2)
        assert cluster.handoffs(result="refused") == 0
        return outputs, count_actions(cluster)


def run_plain(spec: WorkerSpec, requests: list[Json]) -> list[list[Choice]]:
    flags = (*spec.flags, *ROUTER_FLAGS, "--no-enable-prefix-caching")
    with serve(spec.model, *flags, env=spec.env) as server:
        outputs = [stream.result() for stream in [Stream(server, each) for each in requests]]
        assert server.metric("baton_num_preemptions_total") == 0
        return outputs


def check_grammars(requests: list[Json], outputs: list[list[Choice]]) -> None:
    for request, (choice, *_) in zip(requests, outputs, strict=True):
        if pattern := request.get("guided_regex"):
            assert re.fullmatch(pattern, choice.text), choice.text
            assert (choice.token_ids[-1] == END_TOKEN) == (request["min_tokens"] == 0)


def as_run(request: Json, choice: Choice) -> Run:
    logprobs = [
        {int(name.removeprefix("token_id:")): value for name, value in top.items()}
        for top in choice.top_logprobs[:NUM_SCORED_TOKENS]
    ]
    return Run(tuple(request["prompt"]), tuple(choice.token_ids[:NUM_SCORED_TOKENS]), logprobs, 0)


def check_against_transformers(
    weights: Weights, requests: list[Json], outputs: list[list[Choice]]
) -> Iterator[str]:
    """Compares mean errors, since over many seeds some worst case is bound to be unlucky."""
    for name, reference in weights.references.items():
        runs = [
            as_run(request, choice)
            for request, choices in zip(requests, outputs, strict=True)
            for choice in choices
            if request["model"] == (name or "test")
        ]
        tops = [top for run in runs for top in run.logprobs]
        places = ([row for row, top in enumerate(tops) for _ in top], [i for t in tops for i in t])
        reported = torch.tensor([value for top in tops for value in top.values()])
        exact = reference_logprobs(reference, runs)[places]
        rounded = rounded_logprobs(reference, runs, weights.rounding)[places]
        error = (reported - exact).abs().mean()
        bound = max(CPU_TOLERANCE / 10, ROUNDING_ALLOWANCE * (rounded - exact).abs().mean())
        summary = f"{name or 'base'} is off by {error:.1e} of {bound:.1e}"
        assert error <= bound, summary
        if name:
            unadapted = reference_logprobs(weights.references[""], runs)[places]
            assert error < (reported - unadapted).abs().mean(), "the adapter has not acted"
        yield summary


@pytest.mark.parametrize("seed", seeds(os.environ.get("BATON_COMBINATION_SEEDS", DEFAULT_SEEDS)))
def test_a_combination_gives_the_plain_output(seed: int, tmp_path: Path) -> None:
    combination = draw(seed)
    print(combination)
    weights = write_weights(combination, tmp_path)
    is_fast = not ON_CPU and combination.ranks == 1
    for length in LONE_GPU_OUTPUT_LENGTHS if is_fast else OUTPUT_LENGTHS:
        requests = make_requests(combination, length)
        plain = make_worker(combination, weights, length=length, is_tight=False)
        expected = run_plain(plain, requests)
        print(*check_against_transformers(weights, requests, expected), sep="; ")
        check_grammars(requests, expected)

        specs = make_cluster(combination, weights, tmp_path, length)
        outputs, actions = run_combined(combination, specs, requests)
        print(f"{length} tokens each: {actions}")
        for choices, plain_choices in zip(outputs, expected, strict=True):
            for choice, plain_choice in zip(choices, plain_choices, strict=True):
                assert_same_tokens(choice, plain_choice)
        assert outputs == expected
        if not idle_features(combination, actions):
            return
    pytest.fail(f"{idle_features(combination, actions)} did not act")


def test_the_default_seeds_draw_every_feature() -> None:
    drawn = {word for seed in seeds(DEFAULT_SEEDS) for word in str(draw(seed)).split()}
    assert drawn >= {
        *("ranks=2", "adapter", "grammar", "speculation=ngram", "speculation=draft_model"),
        *("prefix_cache", "preemption=recompute", "preemption=swap", "split"),
        *("migration=drain", "migration=crash"),
    }


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("llama-defaults", ("--quantization", "e8p", "--tensor-parallel-size", 2), "E8P"),
        ("gpt-neox", ("--quantization", "e8p"), "E8P"),
        ("mixtral", ("--quantization", "e8p"), "E8P"),
        ("deepseek-v3", ("--quantization", "e8p"), "E8P"),
        ("llama-defaults", ("--tensor-parallel-size", 5), "the sizes that can are 1 to 4"),
        ("llama-defaults", ("--cpu-experts", "all"), "LlamaForCausalLM has none"),
    ],
)
def test_flags_that_do_not_suit_the_model_stop_the_start(
    name: str, flags: tuple[Argument, ...], cause: str, tmp_path: Path
) -> None:
    config = TINY_MODELS[name].config | {"intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    common = (*FREE_PORTS, *DUMMY_FLAGS, "--device", device())
    assert cause in error_of("worker", tmp_path, *common, *flags, env=ENVIRONMENT)


def test_a_draft_model_with_another_vocabulary_stops_the_start(
    dummy_model: Path, tmp_path: Path
) -> None:
    draft = write_dummy_model(tmp_path, vocab_size=640)
    config = json.dumps({"model": str(draft), "num_speculative_tokens": 2})
    flags = (*FREE_PORTS, *DUMMY_FLAGS, "--device", device(), "--speculative-config", config)
    assert "vocabulary has 640 tokens" in error_of("worker", dummy_model, *flags)


def test_fields_that_do_not_combine_are_refused_by_name(dummy_model: Path) -> None:
    beams, grammar = {"use_beam_search": True, "best_of": 2}, {"guided_regex": "a"}
    cases = [
        (grammar, "without an end-of-sequence token cannot be used with structured output"),
        (grammar | {"ignore_eos": True}, "ignore_eos cannot be used with structured output"),
        (grammar | {"guided_choice": ["a"]}, "guided_choice cannot be used with guided_regex"),
        (beams | grammar, "use_beam_search"),
        (beams | {"top_k": 5}, "top_k cannot be used with use_beam_search"),
        (beams | {"min_tokens": 1}, "min_tokens cannot be used with use_beam_search"),
        (beams | {"stream": True}, "use_beam_search cannot be streamed"),
        ({"best_of": 2, "stream": True}, "best_of above n cannot be streamed"),
    ]
    with serve(dummy_model, *DUMMY_FLAGS) as server:
        for fields, cause in cases:
            response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
            assert response.status_code == 400, fields
            assert cause in response.json()["error"]["message"]
