"""`./dev` in a copy of its scripts: with no package manager, and with stand-ins for the tools."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import REPOSITORY


def run_dev(tmp_path: Path, download: Path) -> subprocess.CompletedProcess[str]:
    checkout = tmp_path / "check out"
    shutil.copytree(REPOSITORY / "cmake", checkout / "cmake")
    for name in ("dev", "environment.yml"):
        shutil.copy(REPOSITORY / name, checkout)
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("bash", "curl", "dirname", "mkdir", "rm", "sha256sum", "uname"):
        (tools / name).symlink_to(shutil.which(name) or REPOSITORY / ".env/build/bin" / name)
    environment = {"PATH": str(tools), "BATON_MICROMAMBA_URL": download.as_uri()}
    result = subprocess.run(
        [checkout / "dev", "build"], env=environment, capture_output=True, text=True
    )
    assert list((checkout / ".env/micromamba").iterdir()) == []
    return result


def test_a_download_with_another_checksum_is_never_run(tmp_path):
    download = tmp_path / "micromamba"
    download.write_text("#!/bin/sh\necho it ran\n")
    result = run_dev(tmp_path, download)
    assert result.returncode == 1
    assert "does not have the expected SHA-256" in result.stderr
    assert "it ran" not in result.stdout + result.stderr


def test_a_failed_download_says_what_to_do(tmp_path):
    result = run_dev(tmp_path, tmp_path / "missing")
    assert result.returncode == 1
    assert "put micromamba, mamba or conda on PATH" in result.stderr


# Stands for every tool. It logs its call, and fails if that holds the word in $FAIL.
STAND_IN = """#!/usr/bin/env bash
call="${0##*/} $*"
echo "$call" >>"$CALLS"
[[ $call != *"${FAIL:-nothing}"* ]] || exit 1
if [[ $call == micromamba* ]]; then
  mkdir -p "$5/bin" "$5/etc/ucx"
  touch "$5/etc/ucx/ucx.conf"
  for tool in cmake ctest python; do ln -s "$0" "$5/bin/$tool"; done
elif [[ $call == *"pip download"* ]]; then
  tar --create --gzip --file "${*: -1}/source.tar.gz" --files-from /dev/null
fi
"""


def run_with_stand_ins(tmp_path: Path, command: str, **variables: str) -> tuple[int, str]:
    """The exit status, and the calls made."""
    checkout = tmp_path / "check out"
    shutil.copytree(REPOSITORY / "cmake", checkout / "cmake")
    shutil.copy(REPOSITORY / "dev", checkout)
    installers = ("tests/deploy/install_promtool.sh", "tests/page/install_chromium.sh")
    for name in ("bin/micromamba", *installers, "build/bin/baton"):
        (checkout / name).parent.mkdir(parents=True)
        (checkout / name).write_text(STAND_IN)
        (checkout / name).chmod(0o755)
    (checkout / "bin/nvcc").write_text("#!/bin/sh\necho release 13.0\n")
    (checkout / "bin/nvcc").chmod(0o755)
    for folder in (".", "tests", "tests/deploy"):
        (checkout / folder / "environment.yml").write_text(folder)
    shutil.copytree(REPOSITORY / "worker/sampling", checkout / "worker/sampling")
    calls = tmp_path / "calls"
    environment = {"PATH": f"{checkout}/bin:{os.defpath}", "CALLS": str(calls), "BATON_CUDA": "0"}
    result = subprocess.run([checkout / "dev", command], env=environment | variables)
    return result.returncode, calls.read_text()


def test_tests_get_the_environment_of_each_folder(tmp_path):
    status, calls = run_with_stand_ins(tmp_path, "test")
    assert status == 0
    assert "/.env/deploy --file" in calls
    assert calls.splitlines()[-1].startswith("python -m pytest")


@pytest.mark.parametrize(
    "step", ["download", "--build", ".env/test", ".env/deploy", "promtool", "chromium", "ctest"]
)
def test_a_failure_in_any_step_fails_the_run(tmp_path, step):
    status, calls = run_with_stand_ins(tmp_path, "test", FAIL=step)
    assert status == 1
    assert step in calls
    assert "-m pytest" not in calls


@pytest.mark.parametrize(("cuda", "targets"), [("0", "baton"), ("1", "baton baton_cuda")])
def test_serve_builds_the_back_ends_that_it_may_load(tmp_path, cuda, targets):
    status, calls = run_with_stand_ins(tmp_path, "serve", BATON_CUDA=cuda)
    assert status == 0
    assert calls.endswith(f"--target {targets}\nbaton serve\n")
