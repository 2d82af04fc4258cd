"""A real model that llama.cpp's own tool quantized has the perplexity that its own tool finds."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.gguf_models import convert
from tests.support.server import CHAT_MODEL, REPOSITORY, device, find_model

TOOLS = REPOSITORY / ".env/gguf/bin"
CONTEXT = "256"
# Both programs call them this.
FLAGS = ("--ctx-size", CONTEXT, "--chunks", "2", "--threads", "1")
TEXT_CHARACTERS = 5000
MAX_RESIDENT_SHARE = 1.15

pytestmark = pytest.mark.skipif(not TOOLS.exists(), reason="`./dev test` installs llama.cpp")


def run_tool(name: str, *arguments) -> str:
    result = subprocess.run([TOOLS / name, *arguments], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def plain(data_dir, tmp_path_factory) -> Iterator[Path]:
    path = convert(find_model(CHAT_MODEL), tmp_path_factory.mktemp("gguf") / "f16.gguf", "smollm")
    yield path
    path.unlink()


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0"])
def test_perplexity_is_within_one_percent(mix, plain, data_dir, tmp_path):
    text, path = tmp_path / "text", tmp_path / "quantized.gguf"
    text.write_text((data_dir / "wikitext-2-valid.txt").read_text()[:TEXT_CHARACTERS])
    run_tool("llama-quantize", plain, path, mix)
    log = run_tool("llama-perplexity", "-m", path, "-f", text, "-b", CONTEXT, "--no-warmup", *FLAGS)
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])

    result = run("perplexity", path, "--text", text, "--device", device(), "--json", *FLAGS)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(expected, rel=0.01)
    resident = float(re.search(r"Weights take ([\d.]+) MiB", result.stderr)[1]) * 2**20
    assert resident <= MAX_RESIDENT_SHARE * path.stat().st_size
    path.unlink()
