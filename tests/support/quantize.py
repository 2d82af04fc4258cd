"""Runs `baton quantize` and `baton perplexity` on the device that the tests use."""

import json
import random
from pathlib import Path
from typing import Any

from tests.support.commands import output_of
from tests.support.server import Argument, device

# The tiny models have no tokenizer, so a byte is a token.
SAMPLE_TOKENS = 64
DEVICE_FLAGS = ("--device", device(), "--threads", 1)


def write_text(path: Path, num_samples: int, seed: int = 0) -> Path:
    letters = random.Random(seed).choices(range(32, 127), k=num_samples * SAMPLE_TOKENS)
    path.write_bytes(bytes(letters))
    return path


def quantize(model: Path, out: Path, method: str, *flags: Argument) -> Any:
    """Returns the report."""
    command = ("quantize", model, out, "--method", method, "--json", *DEVICE_FLAGS)
    return json.loads(output_of(*command, *flags))


def perplexity(model: Path, text: Path, *flags: Argument) -> Any:
    command = ("perplexity", model, "--text", text, "--ctx-size", SAMPLE_TOKENS, "--json")
    return json.loads(output_of(*command, *DEVICE_FLAGS, *flags))
