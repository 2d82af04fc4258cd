"""Baton renders templates byte for byte as transformers does, and fails where that fails."""

import contextlib
import itertools
import json
import re
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from jinja2 import TemplateError, UndefinedError

from tests.support.server import CHAT_MODEL, baton_binary, find_model

NOW = 1_720_180_000
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

VARIABLES = {
    "n": 3,
    "s": "héllo 中😀",
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": 2},
    "schema": {"items": "of", "pop": 1},
    "numbers": [1.0, -2.5e-9, 1e22, -(2**63), 2**64 - 1],
    "doc": {"z": [1, 2.0, None, True, [], {}], "a": {"<é>": "'\"\\\n\b\x01\x7f&中😀\u2028"}},
    "people": [{"name": "Bo", "age": 40, "pet": {"kind": "cat"}}, {"name": "Al", "age": 9}],
}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "查询天气 for a <city> & its 'region'",
            "parameters": {
                "type": "object",
                "required": ["zone"],
                "properties": {
                    "zone": {"description": "A city, such as 北京", "type": "string"},
                    "days": {"type": "number", "description": "0 < days", "default": 1.0},
                    "unit": {"type": "string", "enum": ["°C", "°F"], "description": " Unit\n"},
                    "hours": {"type": "array", "items": {"type": "integer"}, "description": ""},
                    "at": {
                        "type": "object",
                        "description": "Where",
                        "properties": {"y": {"type": "number"}, "x": {"type": "boolean"}},
                    },
                },
            },
        },
    },
    {
        "function": {
            "parameters": {"type": "object", "properties": {}},
            "name": "get_time",
            "description": "Takes nothing",
        },
        "type": "function",
    },
]

# Apart from the others, since some templates cannot render these types.
UNION_TOOL = {
    "type": "function",
    "function": {
        "name": "note",
        "description": "Keeps a note",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": ["string", "null"], "description": "Any", "nullable": True},
                "tag": {"oneOf": [{"type": "string", "default": "a"}, {"type": "integer"}]},
            },
        },
    },
}


def turn(role: str, content: str | None, **fields) -> dict:
    return {"role": role, "content": content, **fields}


def call(call_id: str, name: str, **arguments) -> dict:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = turn("system", " Answer in <b>one</b> line.\n")
QUESTION = turn("user", '北京的天气怎么样？ Is 1 < 2 & "so"?\r\n')
WEATHER = call("call00001", "get_weather", zone="北京 <N>", days=2.0, hours=[1], at={"y": None})
RESULT = turn("tool", '{"sky": "晴"}', tool_call_id="call00001", name="get_weather")
ANSWER = turn("assistant", "<think>\nLook up.\n</think>\n\n晴。 ")

CONVERSATIONS = {
    "question": [QUESTION],
    "system": [SYSTEM, QUESTION],
    "turns": [SYSTEM, QUESTION, ANSWER, turn("user", "Thanks 😀 /no_think", name="ann")],
    "reasoning": [QUESTION, turn("assistant", "Clear.", reasoning_content="\nLook up.\n")],
    "empty": [turn("system", ""), turn("user", "")],
    "repeated_role": [QUESTION, QUESTION],
    "null_content": [QUESTION, turn("assistant", None, tool_calls=[WEATHER]), RESULT],
    "call_with_text": [
        SYSTEM,
        QUESTION,
        turn("assistant", "One moment.", tool_calls=[WEATHER]),
        RESULT,
        ANSWER,
        QUESTION,
    ],
    "parallel_calls": [
        QUESTION,
        turn("assistant", None, tool_calls=[WEATHER, call("call00002", "get_time")]),
        RESULT,
        turn("tool", "12:00", tool_call_id="call00002"),
    ],
}

# Whether to add the generation prompt, and further variables.
SETTINGS = [(True, {}), (False, {}), (True, {"enable_thinking": False, "reasoning_effort": "low"})]


@pytest.fixture(scope="module")
def reference():
    """The module with which transformers renders chats, with its clock stopped."""
    from transformers.utils import chat_template_utils

    class StoppedClock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(NOW, tz)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_template_utils, "datetime", StoppedClock)
        yield chat_template_utils


@pytest.fixture(scope="module")
def baton():
    """Sends one request to template_tool, and returns its reply."""
    tool = baton_binary().parents[1] / "test-bin/template_tool"
    with subprocess.Popen(tool, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def render(**request) -> dict:
            process.stdin.write(json.dumps({"now": NOW, **request}).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield render


def snippets() -> list:
    lines = Path(__file__).with_name("snippets.txt").read_text(encoding="utf-8").split("\n")
    return [
        pytest.param(line, id=f"line{number}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("snippet", snippets())
def test_language(snippet, reference, baton):
    source = snippet.removeprefix("!").replace("⏎", "\n").replace("␍", "\r")
    reply = baton(template=source, variables=VARIABLES)
    if snippet.startswith("!"):
        with pytest.raises((TemplateError, TypeError, ValueError, ArithmeticError)):
            reference._compile_jinja_template(source).render(VARIABLES)
        assert "error" in reply
    else:
        assert reply == {"text": reference._compile_jinja_template(source).render(VARIABLES)}


def to_proto(message: dict) -> dict:
    calls = [
        {
            "id": each["id"],
            "name": each["function"]["name"],
            "arguments_json": json.dumps(each["function"]["arguments"]),
        }
        for each in message.get("tool_calls", [])
    ]
    return {**message, "tool_calls": calls}


def render_reference(reference, messages: list[dict], **arguments) -> str:
    """Where a template fails on null content or prints it, that becomes "", as it does in vLLM."""

    def render(chat: list[dict]) -> str:
        return reference.render_jinja_template([chat], **arguments)[0][0]

    with contextlib.suppress(TypeError, UndefinedError):
        text = render(messages)
        if not re.search(r"(?<!: )None", text):
            return text
    return render([{**message, "content": message["content"] or ""} for message in messages])


def compare_conversations(name: str, source: str, reference, baton) -> None:
    num_rendered = 0
    for (label, messages), tools, (add_prompt, kwargs) in itertools.product(
        CONVERSATIONS.items(), [[], TOOLS, [UNION_TOOL]], SETTINGS
    ):
        case = f"{name}: {label}, {len(tools)} tools, {add_prompt=}, {kwargs}"
        conversation = {
            "messages": [to_proto(message) for message in messages],
            "tools_json": [json.dumps(tool) for tool in tools],
            "add_generation_prompt": add_prompt,
            "template_kwargs_json": json.dumps(kwargs),
        }
        reply = baton(template=source, conversation=conversation, special_tokens=SPECIAL_TOKENS)
        try:
            expected = render_reference(
                reference,
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=add_prompt,
                **SPECIAL_TOKENS,
                **kwargs,
            )
        except (TemplateError, TypeError, RecursionError) as error:
            # Only raise_exception gives the base class, and its message must come through.
            message = str(error) if type(error) is TemplateError else ""
            assert "error" in reply, case
            assert reply["error"].endswith(message), case
        else:
            assert reply == {"text": expected}, case
            num_rendered += 1
    assert num_rendered > 0, f"{name} rendered nothing"


def test_published_templates(data_dir, reference, baton):
    paths = sorted((data_dir / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        compare_conversations(path.stem, path.read_text(encoding="utf-8"), reference, baton)


def test_chat_model_template(reference, baton):
    config = json.loads((find_model(CHAT_MODEL) / "tokenizer_config.json").read_bytes())
    compare_conversations(CHAT_MODEL, config["chat_template"], reference, baton)
