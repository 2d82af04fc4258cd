"""Several prompts, echo, prompt logprobs, truncation, best_of and beam search, on a tiny model.

The router does all of this alike for any device, so the worker is on the CPU, in float32.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import pytest
import torch
import transformers

from tests.support.clients import Json, grpc_client, post, stream
from tests.support.openapi import check_schema
from tests.support.parity import CPU_TOLERANCE
from tests.support.server import Server, serve
from tests.support.tiny_models import random_tokens, write_tiny_model

COMPLETIONS = "/v1/completions"
# Without a tokenizer, a text's tokens are its bytes.
TEXT = "Grüße from the lighthouse on the ledge"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
SAMPLED: Json = {"max_tokens": 5, "seed": 3, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = write_tiny_model("llama-defaults", tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def reference(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def server(folder: Path) -> Iterator[Server]:
    flags = ["--device", "cpu", "--dtype", "float32", "--threads", "1", "--max-num-seqs", "8"]
    with serve(folder, *flags, "--kv-cache-tokens", 4096, "--max-queued-requests", 4) as server:
        yield server


def choices(server: Server, **body: object) -> Any:
    return post(server, COMPLETIONS, **body)["choices"]


def test_a_list_of_prompts_equals_separate_requests(server: Server, data_dir: Path) -> None:
    # More than the worker and the queue hold together.
    prompts = [f"Prompt {i}" if i % 2 else random_tokens(i + 1) for i in range(20)]
    body = SAMPLED | {"n": 2, "logprobs": 1}
    singles = [post(server, COMPLETIONS, prompt=prompt, **body) for prompt in prompts]
    expected = [choice for single in singles for choice in single["choices"]]
    before = server.metric("baton_e2e_request_latency_seconds_count")
    reply = post(server, COMPLETIONS, prompt=prompts, **body)
    assert server.metric("baton_e2e_request_latency_seconds_count") == before + 1
    assert reply["choices"] == [choice | {"index": i} for i, choice in enumerate(expected)]
    for key in ("prompt_tokens", "completion_tokens"):
        assert reply["usage"][key] == sum(single["usage"][key] for single in singles)
    check_schema(data_dir, "CreateCompletionResponse", reply)

    streamed: list[list[int]] = [[] for _ in expected]
    for chunk in stream(server, COMPLETIONS, prompt=prompts, **body):
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += choice["token_ids"]
    assert streamed == [choice["token_ids"] for choice in expected]

    batch = {"prompts": [{"tokens": {"ids": prompts[0]}}, {"text": prompts[1]}]}
    sampling = {"max_tokens": 5, "seed": 3, "ignore_eos": True, "n": 2}
    by_grpc = grpc_client(server).call("Generate", {"batch": batch, "sampling": sampling})
    assert [list(choice.token_ids) for choice in by_grpc.choices] == streamed[:4]


def test_echo_and_truncation(server: Server) -> None:
    (plain,) = choices(server, prompt=TEXT, **SAMPLED)
    for prompt in (TEXT, list(TEXT.encode())):
        (echoed,) = choices(server, prompt=prompt, echo=True, **SAMPLED)
        assert echoed == plain | {"text": TEXT + plain["text"]}
    chunks = stream(server, COMPLETIONS, prompt=TEXT, echo=True, **SAMPLED)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == TEXT + plain["text"]

    cut = choices(server, prompt=TEXT * 20, truncate_prompt_tokens=9, echo=True, **SAMPLED)
    assert cut == choices(server, prompt="the ledge", echo=True, **SAMPLED)
    reply = post(server, COMPLETIONS, prompt=TEXT, echo=True, max_tokens=0)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (TEXT, "length")
    assert reply["usage"]["completion_tokens"] == 0


def test_best_of_returns_the_likeliest_candidates(server: Server) -> None:
    candidates = choices(server, prompt=TEXT, n=6, logprobs=0, **SAMPLED)
    candidates.sort(key=lambda choice: -mean(choice["logprobs"]["token_logprobs"]))
    assert [choice["index"] for choice in candidates[:2]] != [0, 1]
    best = choices(server, prompt=TEXT, n=2, best_of=6, **SAMPLED)
    assert best == [candidates[i] | {"index": i, "logprobs": None} for i in range(2)]


@pytest.mark.parametrize(
    ("width", "n", "length_penalty", "early_stopping"),
    [(4, 4, 1, False), (4, 4, 1, True), (3, 1, 0, False), (5, 3, 2, False), (16, 8, -0.5, False)],
)
def test_beam_search_finds_what_transformers_finds(
    server: Server, reference: Any, width: int, n: int, length_penalty: float, early_stopping: bool
) -> None:
    prompts = [random_tokens(3), random_tokens(40)[3:]]
    shared = {"length_penalty": length_penalty, "early_stopping": early_stopping}

    def search(prompt: list[int], stops: list[int]) -> list[list[int]]:
        beams = reference.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            num_beams=width,
            num_return_sequences=n,
            max_new_tokens=12,
            eos_token_id=stops,
            pad_token_id=stops[0],
            **shared,
        )[:, len(prompt) :].tolist()
        ends = [next((i for i, t in enumerate(beam) if t in stops), len(beam)) for beam in beams]
        return [beam[: end + 1] for beam, end in zip(beams, ends, strict=True)]

    # Stop tokens that the beams do run into.
    seen = Counter(token for p in prompts for beam in search(p, [0]) for token in beam[3:])
    stops = [token for token, _ in seen.most_common(4)]
    expected = [beam for prompt in prompts for beam in search(prompt, stops)]
    found = choices(
        server,
        prompt=prompts,
        use_beam_search=True,
        best_of=width,
        n=n,
        stop_token_ids=stops,
        **shared | SAMPLED | {"max_tokens": 12},
    )
    assert [choice["token_ids"] for choice in found] == expected
    assert [choice["finish_reason"] == "stop" for choice in found] == [
        beam[-1] in stops for beam in expected
    ]


def test_beams_reuse_their_prompt(server: Server) -> None:
    before = server.metric("baton_worker_prefill_tokens_total")
    choices(server, prompt=[7] * 160, use_beam_search=True, n=4, **SAMPLED)
    # After the prompt, each of four beams computes its one, two, three and four tokens.
    assert 160 <= server.metric("baton_worker_prefill_tokens_total") - before <= 160 + 4 * 10


def test_beams_take_the_defaults_that_clients_send_for_samplers(server: Server) -> None:
    beams = SAMPLED | {"prompt": [7, 8], "use_beam_search": True, "n": 2}
    defaults = {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "tfs": 1}
    defaults |= {"xtc_threshold": 0.1, "smoothing_curve": 1, "mirostat_mode": 0, "mirostat_tau": 5}
    assert choices(server, **beams, **defaults) == choices(server, **beams)
    refusal = server.http.post("/v1/completions", json=beams | {"tfs": 0})
    assert "tfs cannot be used with use_beam_search" in refusal.json()["error"]["message"]


def test_prompt_logprobs_match_transformers_in_every_shape(server: Server, reference: Any) -> None:
    ids = list(TEXT.encode())
    with torch.inference_mode():
        exact = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    own = pytest.approx(exact[range(len(exact)), ids[1:]].tolist(), abs=CPU_TOLERANCE)
    best = exact.topk(2).indices.tolist()

    # The first request leaves the prompt in the prefix cache, which must hide none of them.
    cases: list[Json] = [{"max_tokens": 0}, {"top_k": 1}, {"use_beam_search": True, "best_of": 2}]
    for fields in cases:
        body = SAMPLED | fields | {"return_tokens_as_token_ids": True, "logprobs": 2}
        (_, choice) = choices(server, prompt=["a", TEXT], echo=True, **body)
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == [f"token_id:{i}" for i in ids + choice["token_ids"]]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1 : len(ids)] == own
        assert [list(top)[:2] for top in logprobs["top_logprobs"][1 : len(ids)]] == [
            [f"token_id:{i}" for i in pair] for pair in best
        ]

    chat = {"messages": [{"role": "user", "content": TEXT}], "prompt_logprobs": 2, "max_tokens": 2}
    for holder in (
        *choices(server, prompt=TEXT, prompt_logprobs=2, n=2),
        post(server, "/v1/chat/completions", **chat),
        stream(server, "/v1/chat/completions", **chat)[0],
    ):
        first, *rest = holder["prompt_logprobs"]
        assert first is None
        assert [top[str(i)]["logprob"] for top, i in zip(rest, ids[1:], strict=True)] == own
        for top, pair in zip(rest, best, strict=True):
            assert [top[str(i)]["rank"] for i in pair] == [1, 2]

    request = {"text": TEXT, "sampling": {"prompt_logprobs": 0, "max_tokens": 0}}
    (by_grpc,) = grpc_client(server).call("Generate", request).choices
    assert [position.chosen.logprob for position in by_grpc.prompt_logprobs] == own
