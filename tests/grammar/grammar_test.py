"""Which texts a structured output allows, against jsonschema, Python's `re` and exact decimals."""

import itertools
import json
import random
import re
import subprocess
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema
import pytest

from tests.support.schemas import suite_groups
from tests.support.server import baton_binary


class RefusedError(Exception):
    pass


class Oracle:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def allowed(self, output: dict[str, Any], texts: list[str]) -> list[str]:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps({"output": output, "texts": texts}), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        if "error" in answer:
            raise RefusedError(answer["error"])
        return list(itertools.compress(texts, answer["allowed"]))

    def fitting(self, schema: object, texts: list[str]) -> list[str]:
        return self.allowed({"json_schema": json.dumps(schema)}, texts)


@pytest.fixture(scope="module")
def oracle() -> Iterator[Oracle]:
    tool = baton_binary().parents[1] / "test-bin/grammar_tool"
    pipe = subprocess.PIPE
    with subprocess.Popen(tool, stdin=pipe, stdout=pipe, text=True) as process:
        yield Oracle(process)


def spellings(value: object) -> list[str]:
    return [
        json.dumps(value),
        json.dumps(value, ensure_ascii=False, separators=(",", ":")),
        json.dumps(value, ensure_ascii=False, indent=2),
    ]


def check_refusal(refusal: str, group: dict[str, Any]) -> None:
    schema = group["schema"]
    if "allows no value" in refusal:
        assert not any(test["valid"] for test in group["tests"]), schema
    else:
        keyword = refusal.split()[0].split(".")[-1]
        assert f'"{keyword}":' in json.dumps(schema), (schema, refusal)


def test_each_schema_of_the_suite_is_enforced_or_refused(oracle: Oracle, data_dir: Path) -> None:
    groups = suite_groups(data_dir)
    values = [test["data"] for group in groups for test in group["tests"]]
    # A grammar takes an object's keys in one order.
    objects = [value for value in values if isinstance(value, dict) and len(value) <= 4]
    values += [dict(items) for value in objects for items in itertools.permutations(value.items())]
    texts = list({text for value in values for text in spellings(value)})
    enforced = 0
    for group in groups:
        schema = group["schema"]
        try:
            allowed = oracle.fitting(schema, texts)
        except RefusedError as refusal:
            check_refusal(str(refusal), group)
            continue
        enforced += 1
        # Every value of the suite is tried on every schema.
        validator = jsonschema.Draft202012Validator(schema)
        assert allowed, schema
        assert [text for text in allowed if not validator.is_valid(json.loads(text))] == [], schema
        for test in group["tests"]:
            assert test["valid"] or not set(spellings(test["data"])) & set(allowed), (schema, test)
    assert (enforced, len(groups)) == (123, 159)


def small_values(depth: int) -> list[object]:
    scalars: list[object] = [None, True, 0, 3, -2.5, "", "a", "ab", "é\n"]
    if depth == 0:
        return scalars
    parts = small_values(depth - 1)[:: 1 if depth == 1 else 23]
    lists = [list(items) for size in range(4) for items in itertools.product(parts, repeat=size)]
    objects = [
        dict(zip(keys, items, strict=True))
        for keys in ("", "a", "b", "c", "ab", "ac", "bc")
        for items in itertools.product(parts, repeat=len(keys))
    ]
    return [*scalars, *lists[:1200], *objects]


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {"type": ["string", "null"], "minLength": 1},
        {"type": "array", "prefixItems": [INTEGER, STRING], "minItems": 1, "items": False},
        {"type": "array", "prefixItems": [INTEGER], "items": STRING, "minItems": 2, "maxItems": 3},
        {"type": "array", "items": {"enum": [0, "a", None]}, "maxItems": 2},
        {"type": "array", "items": {"anyOf": [INTEGER, {"$ref": "#"}]}},
        CLOSED | {"properties": {"a": INTEGER, "b": STRING, "c": True}},
        CLOSED | {"properties": {"a": INTEGER, "b": STRING, "c": False}, "required": ["b"]},
        {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
        {"type": "object", "required": ["a"], "allOf": [{"additionalProperties": INTEGER}]},
        {"type": "integer", "multipleOf": 3, "minimum": -4, "exclusiveMaximum": 3},
        {"enum": [0, 3, "a", "ab", [], None], "maximum": 2, "minLength": 2},
        {
            "oneOf": [
                CLOSED | {"properties": {"a": {"const": 0}, "b": STRING}, "required": ["a"]},
                CLOSED | {"properties": {"a": {"const": 3}, "b": INTEGER}, "required": ["a"]},
                STRING,
            ]
        },
    ],
)
def test_exactly_the_valid_values_are_allowed(oracle: Oracle, schema: Any) -> None:
    validator = jsonschema.Draft202012Validator(schema)
    texts = [text for value in small_values(1) + small_values(2) for text in spellings(value)]
    valid = [text for text in texts if validator.is_valid(json.loads(text))]
    assert valid
    assert oracle.fitting(schema, texts) == valid


def test_no_spelling_of_a_listed_property_passes_for_another(oracle: Oracle) -> None:
    schema = {"properties": {"né": INTEGER, "n/": INTEGER}, "additionalProperties": STRING}
    keys = ["n", "nét", "x", "né", "n/", r"n\u00e9", r"\u006eé", r"n\/"]
    texts = [f'{{"{key}": ""}}' for key in keys]
    assert oracle.fitting(schema, texts) == texts[:3]


def test_numbers_keep_to_their_bounds(oracle: Oracle) -> None:
    rng = random.Random(0)

    def number() -> Decimal:
        return Decimal(rng.randint(-1, 1) * rng.randrange(10 ** rng.randint(1, 6))).scaleb(
            -rng.randrange(4)
        )

    for _ in range(150):
        low, high = sorted([number(), number()])
        kind = rng.choice(["integer", "number"])
        checks = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema = {"type": kind} | {key: float(x) for key, x in checks.items() if rng.random() < 0.8}
        steps = [sign * Decimal(10) ** power for sign in (-1, 0, 1) for power in range(-6, 4)]
        near = {edge + step for edge in (low, high, int(low), int(high), 0) for step in steps}
        texts = [f"{x.normalize():f}" for x in near | {number() for _ in range(30)}]
        validator = jsonschema.Draft202012Validator(schema)
        valid = [text for text in texts if validator.is_valid(json.loads(text))]
        if valid:
            assert oracle.fitting(schema, texts) == valid, schema
        else:
            with pytest.raises(RefusedError, match="allows no value"):
                oracle.fitting(schema, texts)

    # The last would round to the bound.
    texts = ["0.99999999999999", "1.0", "1e0", "0.99999999999999999"]
    assert oracle.fitting({"exclusiveMaximum": 1}, texts) == texts[:1]
    texts = [str(2**63 - 1), str(2**63)]
    assert oracle.fitting(INTEGER | {"maximum": 2**63 - 1}, texts) == texts[:1]


SHORT_TEXTS = [
    "".join(chars) for size in range(5) for chars in itertools.product('ab1 é"-', repeat=size)
]


@pytest.mark.parametrize(
    "pattern",
    [
        "a+",
        "^a|b$",
        r"^(?:a|é)*\d?$",
        r"^[^a\s]+$",
        r'(^"|-)[\w-]\x62',
        r"^(?P<x>a{2}|b{,1}|[1-9]{1,})\.?.\Z",
        r"^\S*?(a|)\u00e9+$",
        "^$",
    ],
)
def test_regular_expressions_match_as_in_python(oracle: Oracle, pattern: str) -> None:
    whole = [text for text in SHORT_TEXTS if re.fullmatch(pattern, text, re.ASCII)]
    assert oracle.allowed({"regex": pattern}, SHORT_TEXTS) == whole
    quoted = {text: json.dumps(text, ensure_ascii=False) for text in SHORT_TEXTS}
    anywhere = [quoted[text] for text in SHORT_TEXTS if re.search(pattern, text, re.ASCII)]
    assert oracle.fitting({"pattern": pattern}, list(quoted.values())) == anywhere


def test_lengths_count_characters(oracle: Oracle) -> None:
    texts = [json.dumps(text, ensure_ascii=False) for text in SHORT_TEXTS if '"' not in text]
    for pattern in ("^.*$", "^a[aé]*$", "^(é1)+$"):
        schema = {"pattern": pattern, "minLength": 2, "maxLength": 3}
        validator = jsonschema.Draft202012Validator(schema)
        valid = [text for text in texts if validator.is_valid(json.loads(text))]
        assert oracle.fitting(schema, texts) == valid


def test_every_date_is_allowed_and_no_other(oracle: Oracle) -> None:
    def exists(year: int, month: int, day: int) -> bool:
        try:
            return bool(date(year, month, day))
        except ValueError:
            return False

    days = list(itertools.product((0, 4, 1900, 2000, 2023, 2024), range(14), range(33)))
    texts = ['"{:04}-{:02}-{:02}"'.format(*day) for day in days]
    expected = [text for text, day in zip(texts, days, strict=True) if exists(*day)]
    assert oracle.fitting({"format": "date"}, texts) == expected


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T23:59:07.25+01:00", "2024-02-29T24:00:00Z"),
        ("time", "08:30:06Z", "08:30:06"),
        ("duration", "P4DT12H30M5S", "PT1D"),
        ("email", "joe.bloggs+x@example.com", "joe..bloggs@example.com"),
        ("hostname", "www.ex-ample.com", "-example.com"),
        ("ipv4", "192.168.0.1", "192.168.0.256"),
        ("ipv6", "2001:db8::8a2e:370:7334", "1::2::3"),
        ("uri", "https://example.com:8080/a%20b?q=1#top", "//example.com"),
        ("uuid", "2eb8aa08-aa98-11ea-b4aa-73b441d16380", "2eb8aa08aa9811eab4aa73b441d16380"),
    ],
)
def test_formats(oracle: Oracle, name: str, good: str, bad: str) -> None:
    assert oracle.fitting({"format": name}, [f'"{good}"', f'"{bad}"']) == [f'"{good}"']


def test_whitespace_is_bounded(oracle: Oracle) -> None:
    texts = ['{\n        "a": 1\n}', '{\n\n"a": 1}', "{\n" + 33 * " " + '"a": 1}', "{} ", "[]"]
    assert oracle.allowed({"json_object": True}, texts) == texts[:1]


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_grammar_file_as_editors_save_it(oracle: Oracle, start: str, line_end: str) -> None:
    lines = ["# Sums", 'root ::= term ("+" term)*', 'term ::= [0-9]+ | "(" root ")"  # Nested']
    texts = ["1+(22+3)", "1+", "(1"]
    assert oracle.allowed({"grammar": start + line_end.join(lines)}, texts) == texts[:1]


def test_choices_are_plain_text(oracle: Oracle) -> None:
    choices = ['a"|b', "\\n", "é\n", "", "[x]*"]
    texts = [*choices, "a", "\n", "x"]
    assert oracle.allowed({"choice": {"values": choices}}, texts) == choices


def schema(value: object) -> dict[str, str]:
    return {"json_schema": json.dumps(value)}


def chain_of_references(length: int) -> dict[str, Any]:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": True}}


def chain_of_rules(length: int) -> str:
    rules = "".join(f'r{i} ::= r{i + 1} "a"\n' for i in range(length))
    return f'root ::= r0\n{rules}r{length} ::= "a"'


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (schema({"items": {"uniqueItems": True}}), "schema.items.uniqueItems is not supported"),
        (schema({"properties": {"a": {"pattern": "("}}}), r"properties.a.pattern has a \("),
        (schema({"format": "isbn"}), 'schema.format "isbn" is not supported'),
        (schema({"pattern": "^a+b+$", "maxLength": 5}), "pattern is supported beside minLength"),
        (schema({"multipleOf": 0.5}), "schema.multipleOf"),
        (schema({"minimum": "1"}), "schema.minimum must be a number"),
        (schema({"type": "text"}), "schema.type"),
        (schema({"$ref": "#"}), "leads back"),
        (schema(chain_of_references(200)), "nested too deeply"),
        (schema({"$ref": "#/$defs/none"}), "points to nothing"),
        (schema({"allOf": 40 * [{"anyOf": [{}, {}]}]}), "too many cases"),
        ({"json_schema": "{"}, "schema"),
        ({"regex": "a(?=b)"}, "lookahead"),
        ({"regex": r"(a)\1"}, r"the escape \\1"),
        ({"regex": "a^b"}, "not at its start or end"),
        ({"regex": "a**"}, "a repeat of nothing"),
        ({"regex": 1000 * "("}, "nested too deeply"),
        ({"regex": "a" * 65537}, "more than 65536 bytes"),
        ({"regex": "a{1048577}"}, "a count above 1048576"),
        ({"choice": {}}, "choice must not be empty"),
        ({"grammar": 'root ::= "a"\nb ::= c'}, 'line 2.*"c" is not defined'),
        ({"grammar": 'start ::= "a"'}, '"root" is not defined'),
        ({"grammar": chain_of_rules(30_000)}, "does not compile"),
        ({"grammar": "#" * (1 << 20)}, "too large"),
        ({}, "needs one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(oracle: Oracle, output: dict[str, Any], cause: str) -> None:
    with pytest.raises(RefusedError, match=cause):
        oracle.allowed(output, [])


def test_a_grammar_that_slows_down_ends_with_an_error(oracle: Oracle) -> None:
    with pytest.raises(RefusedError, match="takes too long for each token"):
        oracle.allowed({"grammar": 'root ::= root root root | "a" | ""'}, [20_000 * "a"])
