"""The third-party programs that these tests run, and the chart as Helm renders it."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.support.server import REPOSITORY, START_SECONDS, Argument

CHART = REPOSITORY / "helm/baton"
DEPLOY = REPOSITORY / "deploy"
LOG_TAIL_CHARACTERS = 4000

Json = dict[str, Any]


def program(name: str) -> str:
    """Skips the test if it is not installed, except in CI."""
    folders = [REPOSITORY / ".env/deploy/bin", REPOSITORY / ".env/promtool/bin"]
    search = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    path = shutil.which(name, path=search) or ""
    if not path:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"{name} is not installed; ./dev test installs it")
    return path


def run(
    name: str, *arguments: Argument, stdin: str = "", **env: str
) -> subprocess.CompletedProcess[str]:
    """Runs a program that sees none of the user's settings, and so none of their clusters."""
    with tempfile.TemporaryDirectory() as home:
        isolated = {
            "HOME": home,
            "KUBECONFIG": f"{home}/none",
            "DOCKER_HOST": f"unix://{home}/none",
        }
        return subprocess.run(
            [program(name), *map(str, arguments)],
            input=stdin,
            env={**isolated, **env},
            capture_output=True,
            text=True,
            timeout=START_SECONDS,
        )


def output_of(name: str, *arguments: Argument, stdin: str = "", **env: str) -> str:
    result = run(name, *arguments, stdin=stdin, **env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def daemon(command: Sequence[Argument], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Kills it after the block, since it has nothing to save. Shows its log if the block fails."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, env={}
        )
    try:
        yield process
    except BaseException:
        print(log, log.read_text()[-LOG_TAIL_CHARACTERS:], sep="\n", file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def example_flags(*names: str) -> list[str]:
    return [f"--values={CHART}/examples/{name}.yaml" for name in names]


def render(*examples: str, values: Json | None = None) -> list[Json]:
    """The objects of the release `baton` in the namespace `llm`."""
    flags = [*example_flags(*examples), "--values=-", "--namespace=llm"]
    text = output_of("helm", "template", "baton", CHART, *flags, stdin=yaml.dump(values or {}))
    return [document for document in yaml.safe_load_all(text) if document]


def find(objects: Sequence[Json], kind: str, name: str) -> Json:
    (found,) = (o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name))
    return found


def selects(selector: dict[str, str], metadata: Json) -> bool:
    return bool(selector.items() <= metadata.get("labels", {}).items())
