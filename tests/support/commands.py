"""Runs `baton` commands that end by themselves."""

import os
import subprocess
from collections.abc import Mapping

from tests.support.server import START_SECONDS, Argument, baton_binary

# Serves a `write_dummy_model` folder in a fraction of a second.
DUMMY_FLAGS = ("--load-format", "dummy", "--threads", "1", "--kv-cache-tokens", "16384")
FREE_PORTS = ("--port", "0", "--grpc-port", "0")


def run(
    *arguments: Argument, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Never reaches the Hugging Face Hub unless `env` says so. Surrogates stand for raw bytes."""
    return subprocess.run(
        [str(argument) for argument in (baton_binary(), *arguments)],
        input=stdin,
        env={**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=START_SECONDS,
    )


def output_of(*arguments: Argument, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Standard output of a command that must succeed."""
    result = run(*arguments, stdin=stdin, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def error_of(*arguments: Argument, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Standard error of a command that must fail, without a crash and without output."""
    result = run(*arguments, stdin=stdin, env=env)
    assert result.returncode in (1, 2), (result.returncode, result.stderr)
    assert result.stdout == ""
    return result.stderr
