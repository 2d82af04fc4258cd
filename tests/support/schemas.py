"""The JSON Schema Test Suite, as BATON_TEST_DATA has it."""

import json
from pathlib import Path
from typing import Any


def suite_groups(data_dir: Path) -> list[Any]:
    """Each has a `schema`, and `tests` whose `data` is `valid` or not."""
    files = sorted((data_dir / "json-schema").glob("*.json"))
    return [group for file in files for group in json.loads(file.read_text(encoding="utf-8"))]
