"""Generates the stubs as a wheel is built. A source archive carries the .proto files instead."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateStubs(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        project = here if (here / "proto").is_dir() else here.parent.parent
        protos = sorted((project / "proto/baton/v1").glob("*.proto"))
        files = build_data["force_include"]
        self._generated = Path(tempfile.mkdtemp())
        if self.target_name == "sdist":
            for file in (*protos, project / "LICENSE"):
                files[str(file)] = str(file.relative_to(project))
            return

        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{project / 'proto'}"]
        for kind in ("python", "grpc_python", "mypy", "mypy_grpc"):
            command.append(f"--{kind}_out={self._generated}")
        subprocess.run([*command, *protos], check=True)
        (self._generated / "baton/v1/__init__.py").touch()
        files[str(self._generated / "baton/v1")] = "baton/v1"
        files[str(project / "LICENSE")] = "baton/LICENSE"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._generated)
