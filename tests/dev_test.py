"""`./dev` on a host that has no package manager."""

import shutil
import subprocess
from pathlib import Path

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
