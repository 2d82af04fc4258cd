"""clang_tidy.py BUILD_FOLDER [FILE...]: runs clang-tidy on some or all of the source files.

The build's commands are GCC's and nvcc's, so they are first rewritten into ones that Clang takes.
"""

import itertools
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GCC = ROOT / ".env/build/bin/x86_64-conda-linux-gnu-g++"


def preprocessor_flags(command: list[str]) -> list[str]:
    """The definitions and include paths of a command. Precompiled headers are left out."""
    flags = []
    for previous, word in itertools.pairwise(command):
        if word.startswith(("-D", "-I")):
            flags.append(word)
        elif previous == "-isystem":
            flags += [previous, word]
    return flags


def clang_command(entry: dict[str, str]) -> list[str]:
    command = shlex.split(entry["command"])
    # Naming GCC as the compiler makes Clang use its standard library and sysroot.
    words = [str(GCC), "-std=c++20", *preprocessor_flags(command)]
    if entry["file"].endswith(".cu"):
        nvcc = next(word for word in command if word.endswith("nvcc"))
        toolkit = Path(nvcc).resolve().parent.parent
        words += ["-x", "cuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib"]
        words += ["-isystem", str(toolkit / "include/cccl"), "-Wno-unknown-cuda-version"]
        words += [f"-I{ROOT}"]
    return [*words, "-c", entry["file"]]


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = [
        {"directory": entry["directory"], "file": entry["file"], "arguments": clang_command(entry)}
        for entry in json.loads((build / "compile_commands.json").read_text())
        if not Path(entry["file"]).is_relative_to(build)
    ]
    database = build / "clang-tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(entries))

    def passes(file: str) -> bool:
        result = subprocess.run(
            ["clang-tidy", "--quiet", "-p", str(database), file], capture_output=True, text=True
        )
        if result.returncode != 0:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    files = sys.argv[2:] or sorted({str(entry["file"]) for entry in entries})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, files)).count(False)
    print(f"clang-tidy: {len(files)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
