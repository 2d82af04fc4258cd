"""Checks documents against OpenAI's description of its API."""

import functools
import gzip
import json
from pathlib import Path

import jsonschema


def _with_nullable(node: object) -> object:
    """OpenAI's description still has OpenAPI 3.0's `nullable`, which JSON Schema lacks."""
    if isinstance(node, list):
        return [_with_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: _with_nullable(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@functools.cache
def _components(data_dir: Path) -> object:
    description = json.loads(gzip.decompress((data_dir / "openai-openapi.json.gz").read_bytes()))
    return _with_nullable(description["components"])


def check_schema(data_dir: Path, name: str, *documents: object) -> None:
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components(data_dir)}
    for document in documents:
        jsonschema.Draft202012Validator(schema).validate(document)
