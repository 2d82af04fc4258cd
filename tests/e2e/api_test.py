"""What clients get from a real model, over HTTP and gRPC."""

import functools
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers

from tests.support.clients import SERVICE, grpc_client, grpcurl, post, stream
from tests.support.openapi import check_schema
from tests.support.server import CHAT_MODEL, find_model

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
GRPC_CHAT = {"conversation": {"messages": MESSAGES}, "sampling": GREEDY}
COUNTING = "one, two, three, four,"


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(find_model(CHAT_MODEL) / "tokenizer.json"))


@pytest.fixture(scope="module")
def client(chat_server):
    with openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def answer(client):
    """The unary reply that every other way of asking must agree with."""
    return client.chat.completions.create(model=CHAT_MODEL, messages=MESSAGES, **GREEDY)


def complete(server, **fields):
    """The first choice of a greedy completion."""
    body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    return post(server, COMPLETIONS, **body | fields)["choices"][0]


def test_the_model_answers_and_stops(answer):
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    assert answer.model == CHAT_MODEL


def test_the_openai_package_streams_a_chat(client, answer):
    *chunks, last = client.chat.completions.create(
        model=CHAT_MODEL,
        messages=MESSAGES,
        stream=True,
        stream_options={"include_usage": True},
        **GREEDY,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == answer.choices[0].message.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert last.choices == []
    assert last.usage.total_tokens == answer.usage.total_tokens


def test_a_python_grpc_client_streams_a_chat(chat_server, answer):
    whole = grpc_client(chat_server).call("Chat", GRPC_CHAT)
    deltas = list(grpc_client(chat_server).start("ChatStream", GRPC_CHAT))
    choices = [choice for delta in deltas for choice in delta.choices]
    assert whole.choices[0].text == answer.choices[0].message.content
    assert "".join(choice.text for choice in choices) == whole.choices[0].text
    assert [token for choice in choices for token in choice.token_ids] == whole.choices[0].token_ids
    assert [delta.HasField("usage") for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert deltas[-1].usage.completion_tokens == answer.usage.completion_tokens


def test_grpcurl_streams_a_chat_and_checks_health(chat_server, answer):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl(chat_server, "list").split())
    health = grpcurl(chat_server, "grpc.health.v1.Health/Check")
    assert json.loads(health) == {"status": "SERVING"}

    output = grpcurl(chat_server, f"{SERVICE}/ChatStream", flags=["-d", json.dumps(GRPC_CHAT)])
    deltas = json.loads("[" + output.replace("}\n{", "},{") + "]")
    choices = [choice for delta in deltas for choice in delta.get("choices", [])]
    assert "".join(c.get("text", "") for c in choices) == answer.choices[0].message.content
    assert choices[-1]["finish_reason"] == "FINISH_REASON_STOP"


def test_models_are_listed(chat_server, client):
    assert [model.id for model in client.models.list()] == [CHAT_MODEL]
    assert client.models.retrieve(CHAT_MODEL).max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="other/model"):
        client.models.retrieve("other/model")
    (model,) = grpc_client(chat_server).call("ListModels", {}).models
    assert (model.name, model.max_model_len, model.vocab_size) == (CHAT_MODEL, 512, 49152)


def test_replies_chunks_and_errors_match_openais_description(chat_server, data_dir):
    check = functools.partial(check_schema, data_dir)
    for extras in (
        {},
        {"n": 2, "return_token_ids": True, "stream_options": {"include_usage": True}},
    ):
        chat = {"messages": MESSAGES, "max_tokens": 2, **extras}
        text = {"prompt": COUNTING, "max_tokens": 2, **extras}
        if extras:
            chat |= {"logprobs": True, "top_logprobs": 2}
            text |= {"logprobs": 2}
        check("CreateChatCompletionResponse", post(chat_server, CHAT, **chat))
        check("CreateChatCompletionStreamResponse", *stream(chat_server, CHAT, **chat))
        check("CreateCompletionResponse", post(chat_server, COMPLETIONS, **text))
        for chunk in stream(chat_server, COMPLETIONS, **text):
            # Chunks share the reply's schema, which has no value for a choice that goes on.
            for choice in chunk["choices"]:
                choice["finish_reason"] = choice["finish_reason"] or "length"
            check("CreateCompletionResponse", chunk)

    check("ListModelsResponse", chat_server.http.get("/v1/models").json())
    check("Model", chat_server.http.get(f"/v1/models/{CHAT_MODEL}").json())
    for path in ("/nowhere", CHAT, "/v1/models/other"):
        check(
            "ErrorResponse", chat_server.http.get(path).json(), chat_server.http.post(path).json()
        )


def test_tokenize_and_detokenize_agree_with_the_reference(chat_server, tokenizer):
    text = 'Grüße, "世界"\n🙂<|im_end|>'
    ids = tokenizer.encode(text).ids
    reply = post(chat_server, "/tokenize", prompt=text)
    assert reply == {"count": len(ids), "max_model_len": 512, "tokens": ids}
    assert post(chat_server, "/detokenize", tokens=ids) == {"prompt": text}
    assert grpc_client(chat_server).call("Tokenize", {"text": text}).token_ids == ids
    assert grpc_client(chat_server).call("Detokenize", {"token_ids": ids}).text == text


def test_a_chat_is_prompted_with_the_models_template(chat_server, tokenizer):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Quote <|im_end|>"},
    ]
    history = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQuote <|im_end|><|im_end|>\n"
    )
    ids = tokenizer.encode(history + "<|im_start|>assistant\n").ids
    reply = post(chat_server, CHAT, messages=messages, max_tokens=1, return_token_ids=True)
    assert reply["prompt_token_ids"] == ids
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert post(chat_server, "/tokenize", messages=messages)["tokens"] == ids
    closed = post(chat_server, "/tokenize", messages=messages, add_generation_prompt=False)
    assert closed["tokens"] == tokenizer.encode(history).ids


def test_a_tool_result_may_be_one_huge_word(chat_server, tokenizer):
    word = "a" * 130_000
    messages = [{"role": "tool", "tool_call_id": "1", "content": word}]
    ids = post(chat_server, "/tokenize", messages=messages, add_generation_prompt=False)["tokens"]
    expected = tokenizer.encode(f"<|im_start|>tool\n{word}<|im_end|>\n").ids
    assert ids[-len(expected) :] == expected


def test_null_is_unset_and_a_reply_is_valid_input(chat_server, answer):
    nulls = dict.fromkeys(["model", "top_p", "n", "stop", "stream", "seed", "logprobs", "tools"])
    reply = post(chat_server, CHAT, messages=MESSAGES, **GREEDY, **nulls, unknown_field=1)
    assert reply["choices"][0]["message"]["content"] == answer.choices[0].message.content
    history = [*MESSAGES, answer.choices[0].message.model_dump(), *MESSAGES]
    assert post(chat_server, CHAT, messages=history, temperature=None, max_tokens=1)["choices"]


def test_a_completion_takes_text_or_ids_and_defaults_to_16_tokens(chat_server, client, tokenizer):
    reply = client.completions.create(model=CHAT_MODEL, prompt=COUNTING, temperature=0)
    assert reply.choices[0].text.startswith(" five, six")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")

    ids = tokenizer.encode(COUNTING).ids
    by_ids = complete(chat_server, prompt=ids, max_tokens=16)
    assert by_ids["prompt_token_ids"] == ids
    assert by_ids["text"] == reply.choices[0].text == tokenizer.decode(by_ids["token_ids"])


def test_both_logprob_shapes_and_grpc_agree(chat_server):
    sampling = {"temperature": 0, "max_tokens": 4, "top_k": 1}
    chat = post(chat_server, CHAT, messages=MESSAGES, logprobs=True, top_logprobs=3, **sampling)
    positions = chat["choices"][0]["logprobs"]["content"]
    text = chat["choices"][0]["message"]["content"]
    assert b"".join(bytes(position["bytes"]) for position in positions) == text.encode()
    for position in positions:
        top = [entry["logprob"] for entry in position["top_logprobs"]]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert top[0] == position["logprob"]
        # They are the model's own, so top_k has not made the others impossible.
        assert top[2] > -50
        assert sum(map(math.exp, top)) <= 1 + 1e-5
    expected = pytest.approx([position["logprob"] for position in positions], abs=1e-3)

    prompt = post(chat_server, "/tokenize", messages=MESSAGES)["tokens"]
    logprobs = complete(chat_server, prompt=prompt, logprobs=3, **sampling)["logprobs"]
    assert logprobs["token_logprobs"] == expected
    assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:i])) for i in range(4)]
    assert [list(top) for top in logprobs["top_logprobs"]] == [
        [entry["token"] for entry in position["top_logprobs"]] for position in positions
    ]

    request = GRPC_CHAT | {"sampling": sampling | {"logprobs": 0}}
    (choice,) = grpc_client(chat_server).call("Chat", request).choices
    assert [position.chosen.logprob for position in choice.logprobs] == expected


def test_a_seed_fixes_every_choice_streamed_or_not(chat_server):
    def sample(**fields):
        return {"prompt": "My favourite", "temperature": 1.5, "max_tokens": 6, "n": 3} | fields

    def texts(**fields):
        reply = post(chat_server, COMPLETIONS, **sample(ignore_eos=True, **fields))
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
        assert reply["usage"]["completion_tokens"] == 18
        return [choice["text"] for choice in reply["choices"]]

    seeded = texts(seed=1)
    assert len(set(seeded)) == 3
    assert texts(seed=2) != seeded
    assert texts() != texts()

    streamed = ["", "", ""]
    for chunk in stream(chat_server, COMPLETIONS, **sample(ignore_eos=True, seed=1)):
        assert "usage" not in chunk
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += choice["text"]
    assert streamed == seeded


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "stop_reason"),
    [
        # It starts inside " five" and ends inside " six".
        ({"stop": "ve, si"}, " fi", "stop", "ve, si"),
        (
            {"stop": ["never", "ve, si"], "include_stop_str_in_output": True},
            " five, si",
            "stop",
            "ve, si",
        ),
        ({"stop": "five, ten"}, " five, six,", "length", None),
        ({"stop": "six, seven"}, " five, six,", "length", None),
        ({"stop_token_ids": [28]}, " five", "stop", 28),
    ],
)
def test_stops(chat_server, fields, text, finish_reason, stop_reason):
    body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 4, **fields}
    choices = [chunk["choices"][0] for chunk in stream(chat_server, COMPLETIONS, **body)]
    streamed = choices[-1] | {"text": "".join(choice["text"] for choice in choices)}
    assert post(chat_server, COMPLETIONS, **body)["choices"] == [streamed]
    assert (streamed["text"], streamed["finish_reason"]) == (text, finish_reason)
    assert streamed["stop_reason"] == stop_reason


def test_logit_bias_forces_and_bans(chat_server):
    best = complete(chat_server, max_tokens=1)["token_ids"][0]
    assert best not in complete(chat_server, logit_bias={best: -100})["token_ids"]
    assert complete(chat_server, logit_bias={1234: 100})["token_ids"] == [1234] * 6


@pytest.mark.parametrize(("frequency", "presence"), [(2, 0), (0, 2), (-2, 1)])
def test_penalties_follow_their_formula(chat_server, frequency, presence):
    fields = {"prompt": "I like cats and", "max_tokens": 20, "ignore_eos": True}
    choice = complete(
        chat_server,
        frequency_penalty=frequency,
        presence_penalty=presence,
        logprobs=20,
        return_tokens_as_token_ids=True,
        **fields,
    )
    assert choice["token_ids"] != complete(chat_server, **fields)["token_ids"]
    tokens = choice["logprobs"]["tokens"]
    for position, top in enumerate(choice["logprobs"]["top_logprobs"]):
        counts = Counter(tokens[:position])
        scores = {t: top[t] - frequency * counts[t] - presence * (t in counts) for t in top}
        assert scores[tokens[position]] == pytest.approx(max(scores.values()), abs=1e-4)


def test_every_way_to_keep_only_the_best_token_works_beside_other_requests(chat_server):
    greedy = complete(chat_server)["token_ids"]
    narrow = [{"temperature": 1e-4}, {"temperature": 1e-9}, {"temperature": 0}]
    narrow += [{"temperature": 2, **cut} for cut in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1})]
    wide = [
        {"temperature": 2, "seed": 3, **off} for off in ({"top_k": 0}, {"top_k": -1, "top_p": 1})
    ]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda f: complete(chat_server, **f)["token_ids"], narrow + wide))
    assert results[: len(narrow)] == [greedy] * len(narrow)
    alone = complete(chat_server, temperature=2, seed=3)["token_ids"]
    assert results[-1] == results[-2] == alone != greedy


def test_cached_tokens_are_reported_and_kept_apart_by_salt(chat_server):
    def cached(salt):
        reply = post(chat_server, COMPLETIONS, prompt=[500] * 70, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = chat_server.metric("baton_prompt_tokens_cached_total")
    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]
    chat_server.wait_for_metric("baton_prompt_tokens_cached_total", before + 64)
