"""Tool calls and reasoning, through a real router with published chat templates.

The workers are scripted. What one says is what transformers renders for the assistant's turn, which
is what the model was trained to write. Every marker is a special token.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import openai
import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.clients import Json, grpc_client, post, stream
from tests.support.commands import output_of
from tests.support.openapi import check_schema
from tests.support.scripted_worker import ScriptedWorker, scripted_worker
from tests.support.server import Server, start, wait_until

CHAT = "/v1/chat/completions"
QWEN2 = "Qwen-Qwen2.5-7B-Instruct"
QWEN3 = "Qwen-Qwen3-0.6B"
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL = "mistralai-Mistral-Nemo-Instruct-2407"
DEEPSEEK = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"
CALLERS = [QWEN2, QWEN3, HERMES, LLAMA, MISTRAL]

EOS = "</s>"
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": EOS}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>"]

QUESTION: list[Any] = [{"role": "user", "content": "Weather and time?"}]
CITY = {"city": {"type": "string", "description": "Where"}}
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Tells the {name}",
            "parameters": {"type": "object", "properties": properties},
        },
    }
    for name, properties in (("weather", CITY), ("time", {}))
]
CALLS: list[tuple[str, Json]] = [("weather", {"city": 'Tromsø 🌧 "}]'}), ("time", {})]


def calling(calls: list[tuple[str, Json]]) -> Json:
    entries = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def calls_of(message: Json) -> list[tuple[str, Json]]:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@dataclass
class Stage:
    router: Server
    tokenizer: tokenizers.Tokenizer
    templates: dict[str, str]
    workers: dict[str, ScriptedWorker]

    def render(self, model: str, messages: list[Json], **options: Any) -> str:
        template = self.templates[model]
        texts, _ = render_jinja_template(
            [messages], chat_template=template, **NAMED_TOKENS, **options
        )
        return str(texts[0])

    def turn(self, model: str, message: Json) -> str:
        """How the model writes this answer to QUESTION, up to its end token."""
        prompt = self.render(model, QUESTION, tools=TOOLS, add_generation_prompt=True)
        whole = self.render(model, [*QUESTION, message], tools=TOOLS)
        assert whole.startswith(prompt)
        return re.sub(r"(<\|im_end\|>\n|<\|eot_id\|>|</s>)$", "", whole.removeprefix(prompt))

    def say(self, model: str, text: str, tokens_per_step: int = 1) -> list[int]:
        worker = self.workers[model]
        worker.script = self.tokenizer.encode(text + EOS).ids
        worker.tokens_per_step = tokens_per_step
        return worker.script

    def ask(self, model: str, **fields: object) -> tuple[Json, str]:
        """The message and the finish reason, which must be the same streamed and not."""
        body = {"model": model, "messages": QUESTION, "tools": TOOLS} | fields
        (choice,) = post(self.router, CHAT, **body)["choices"]
        chunks = [chunk["choices"][0] for chunk in stream(self.router, CHAT, **body)]
        deltas, message = [chunk["delta"] for chunk in chunks], choice["message"]
        for key in ("content", "reasoning", "reasoning_content"):
            assert "".join(delta.get(key) or "" for delta in deltas) == (message.get(key) or "")
        assert [call for delta in deltas for call in calls_of(delta)] == calls_of(message)
        assert [c["finish_reason"] for c in chunks if c["finish_reason"]] == [
            choice["finish_reason"]
        ]
        return message, choice["finish_reason"]


def train_tokenizer() -> tokenizers.Tokenizer:
    """Its tokens straddle the parts of a call, and split the characters that it has not seen."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[*NAMED_TOKENS.values(), *MARKERS],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([json.dumps([TOOLS, calling(CALLS)])], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def stage(data_dir: Path) -> Iterator[Stage]:
    tokenizer = train_tokenizer()
    templates = {path.stem: path.read_text() for path in (data_dir / "templates").glob("*.jinja")}
    files = {
        "tokenizer_json": tokenizer.to_str().encode(),
        "tokenizer_config_json": json.dumps(NAMED_TOKENS).encode(),
    }
    sizes = {"max_model_len": 8192, "vocab_size": tokenizer.get_vocab_size()}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                scripted_worker(name=name, text=files | {"chat_template": text.encode()}, **sizes)
            )
            for name, text in templates.items()
        }
        addresses = [worker.address for worker in workers.values()]
        router = stack.enter_context(start("router", "--worker", *addresses))
        wait_until(
            lambda: len(router.http.get("/v1/models").json()["data"]) == len(workers), "the workers"
        )
        yield Stage(router, tokenizer, templates, workers)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", CALLERS)
def test_the_openai_package_runs_a_tool_loop(stage: Stage, model: str, streamed: bool) -> None:
    def ask(messages: list[Any]) -> Any:
        url = f"{stage.router.url}/v1"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            completions = client.chat.completions
            if not streamed:
                return completions.create(model=model, messages=messages, tools=TOOLS).choices[0]
            with completions.stream(model=model, messages=messages, tools=TOOLS) as events:
                return events.get_final_completion().choices[0]

    calls = CALLS[:1] if model == LLAMA else CALLS
    stage.say(model, stage.turn(model, calling(calls)))
    choice = ask(QUESTION)
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert calls_of(choice.message.model_dump()) == calls
    ids = [call.id for call in choice.message.tool_calls]
    assert len(set(ids)) == len(calls)

    results = [{"role": "tool", "tool_call_id": call_id, "content": "fine"} for call_id in ids]
    stage.say(model, "Rain at noon.")
    answer = ask([*QUESTION, choice.message, *results])
    assert (answer.message.content, answer.finish_reason) == ("Rain at noon.", "stop")
    assert not answer.message.tool_calls

    turn = calling(calls)
    for call, call_id in zip(turn["tool_calls"], ids, strict=True):
        call["id"] = call_id
    history = [*QUESTION, turn, *results]
    expected = stage.render(model, history, tools=TOOLS, add_generation_prompt=True)
    assert stage.workers[model].last_prompt == stage.tokenizer.encode(expected).ids


def test_every_other_template_is_refused_by_name_unless_calls_are_off(stage: Stage) -> None:
    others = stage.templates.keys() - CALLERS
    assert {"Qwen3-Coder", "GLM-4.6"} <= others  # These two have Hermes's tags.
    for model in others:
        body = {"model": model, "messages": QUESTION, "tools": TOOLS}
        response = stage.router.http.post(CHAT, json=body)
        assert response.status_code == 400, model
        assert f'tools cannot be used with model "{model}"' in response.json()["error"]["message"]
        stage.say(model, "Hello")
        assert stage.ask(model, tool_choice="none")[0]["content"] == "Hello"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "date"}}}, "which is no tool"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a", "strict": 1}}]}, "tools[0].function.strict"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
    ],
)
def test_what_cannot_be_honoured_is_refused(stage: Stage, fields: Json, cause: str) -> None:
    body = {"model": QWEN2, "messages": QUESTION, "tools": TOOLS} | fields
    response = stage.router.http.post(CHAT, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_replies_and_chunks_match_openais_description(stage: Stage, data_dir: Path) -> None:
    for extras in ({}, {"content": "Wait.", "reasoning_content": "Hm"}):
        stage.say(QWEN3, stage.turn(QWEN3, calling(CALLS) | extras), tokens_per_step=3)
        body = {"model": QWEN3, "messages": QUESTION, "tools": TOOLS, "n": 2}
        reply = post(stage.router, CHAT, **body)
        for choice in reply["choices"]:
            assert calls_of(choice["message"]) == CALLS
            assert choice["message"]["content"] == extras.get("content")
        check_schema(data_dir, "CreateChatCompletionResponse", reply)
        chunks = stream(stage.router, CHAT, **body)
        check_schema(data_dir, "CreateChatCompletionStreamResponse", *chunks)


def test_max_tokens_at_any_point_ends_with_length_and_loses_nothing(stage: Stage) -> None:
    tokens = stage.say(MISTRAL, stage.turn(MISTRAL, calling(CALLS[:1])), tokens_per_step=4)
    for count in range(1, len(tokens)):
        message, reason = stage.ask(MISTRAL, max_tokens=count)
        assert reason == "length"
        text = stage.tokenizer.decode(tokens[:count], skip_special_tokens=False)
        if text.endswith(('0"}', '0"}]')):
            assert (message["content"], calls_of(message)) == (None, CALLS[:1])
        else:
            assert (message["content"], calls_of(message)) == (text, [])


@pytest.mark.parametrize("tokens_per_step", [1, 5])
def test_stop_strings_and_single_calls(stage: Stage, tokens_per_step: int) -> None:
    calls = [("time", {}), ("weather", {"city": "Oslo"})]
    text = stage.turn(QWEN2, calling(calls))
    stage.say(QWEN2, text, tokens_per_step)
    cases: list[tuple[Json, int]] = [
        ({"stop": '"Oslo"!'}, 2),
        ({"skip_special_tokens": False}, 2),
        ({"stop": "</tool_call>"}, 1),
        ({"parallel_tool_calls": False}, 1),
    ]
    for fields, count in cases:
        message, reason = stage.ask(QWEN2, **fields)
        assert (message["content"], reason) == (None, "tool_calls")
        assert calls_of(message) == calls[:count]
    message, reason = stage.ask(QWEN2, tool_choice="none", skip_special_tokens=False)
    assert (message["content"], calls_of(message), reason) == (text, [], "stop")

    # Its template would not take two calls back.
    stage.say(LLAMA, '<|python_tag|>{"name": "time", "parameters": {}}; {"name": "time"}')
    assert calls_of(stage.ask(LLAMA)[0]) == calls[:1]


def test_a_call_outlives_its_worker_and_grpc_has_it_too(stage: Stage) -> None:
    turn = calling(CALLS) | {"content": "Wait.", "reasoning_content": "Hm"}
    tokens = stage.say(QWEN3, stage.turn(QWEN3, turn))
    stage.workers[QWEN3].fail_at = len(tokens) // 2
    conversation = {"messages": QUESTION, "tools_json": [json.dumps(tool) for tool in TOOLS]}
    request = {"model": QWEN3, "conversation": conversation}
    client = grpc_client(stage.router)
    deltas = [choice for delta in client.start("ChatStream", request) for choice in delta.choices]
    assert stage.router.metric("baton_failovers_total") == 1
    for parts in (deltas, client.call("Chat", request).choices):
        assert "".join(part.reasoning_content for part in parts) == "Hm"
        assert "".join(part.text for part in parts) == "Wait."
        calls = [call for part in parts for call in part.tool_calls]
        assert [(call.name, json.loads(call.arguments_json)) for call in calls] == CALLS
        assert [call.index for call in calls] == [0, 1]
    refused = client.start("Chat", request | {"tool_choice": 7})
    assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT


THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
OPEN_THOUGHT = [*QUESTION, {"role": "assistant", "content": "<think>\nSo"}]


@pytest.mark.parametrize(
    ("model", "fields", "output", "reasoning", "content"),
    [
        (QWEN3, {}, "<think>\nHm\n</think>\n\nYes", "Hm", "Yes"),
        (QWEN3, {}, "<think>\nHm", "Hm", ""),
        (QWEN3, {"include_reasoning": False}, "<think>Hm</think>Yes", None, "Yes"),
        (DEEPSEEK, THINKING, "Hm\n</think>\n\nYes", "Hm", "Yes"),
        (DEEPSEEK, {}, "Yes", None, "Yes"),
        ("deepseek-ai-DeepSeek-V3.1", THINKING, "Hm</think>Yes", "Hm", "Yes"),
        (QWEN2, {"skip_special_tokens": False}, "<think>a</think>", None, "<think>a</think>"),
        (
            DEEPSEEK,
            {"messages": [{"role": "user", "content": "<think>"}], "add_generation_prompt": False},
            "Yes",
            None,
            "Yes",
        ),
        (
            DEEPSEEK,
            {"messages": OPEN_THOUGHT, "continue_final_message": True},
            ".</think>A",
            ".",
            "A",
        ),
    ],
)
def test_reasoning_has_its_own_field(
    stage: Stage, model: str, fields: Json, output: str, reasoning: str | None, content: str
) -> None:
    stage.say(model, output)
    message, _ = stage.ask(model, tools=None, **fields)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)
    assert message.get("reasoning") == reasoning


def test_baton_chat_pipes_only_the_answer(stage: Stage) -> None:
    stage.say(QWEN3, "<think>Hm</think>Yes")
    target = stage.router.grpc_target
    assert output_of("chat", "--target", target, "--model", QWEN3, "Well?") == "Yes\n"


@pytest.mark.parametrize("model", [QWEN2, QWEN3, LLAMA, MISTRAL])
def test_a_final_message_is_continued_as_transformers_does(stage: Stage, model: str) -> None:
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    expected = stage.render(model, messages, continue_final_message=True)
    body = {"model": model, "messages": messages, "continue_final_message": True}
    assert post(stage.router, "/tokenize", **body)["tokens"] == stage.tokenizer.encode(expected).ids
