"""clang_tidy.py BUILD_FOLDER [FILE...]: runs clang-tidy on some or all of the source files.

The build's commands are GCC's and nvcc's, so they are first rewritten into ones that Clang takes.
Three things make it fast: the libraries' headers are precompiled, a plug-in keeps the checks from
walking them, and a file that has passed is skipped until it or something it includes changes.
"""

import fcntl
import functools
import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = ROOT / ".env"
LLVM = ENVIRONMENTS / "lint"
CONFIG = ROOT / ".clang-tidy"
PLUGIN = ROOT / "cmake/lint/own_code_only.cc"
LIBRARY_HEADERS = ROOT / "cmake/lint/library_headers.h"
# The standard library and sysroot of the build.
TOOLCHAIN = (
    "--no-default-config",
    "--target=x86_64-conda-linux-gnu",
    f"--gcc-toolchain={ENVIRONMENTS}/build",
    f"--sysroot={ENVIRONMENTS}/build/x86_64-conda-linux-gnu/sysroot",
    "-std=c++20",
)


@dataclass(frozen=True)
class Source:
    file: Path
    language: tuple[str, ...]  # Empty for C++.
    definitions: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()  # Each is -IFOLDER or -isystemFOLDER.

    def flags(self) -> list[str]:
        return [*TOOLCHAIN, *self.language, *self.definitions, *self.search_path]


def parse_command(entry: dict[str, str]) -> Source:
    """Keeps the definitions and include paths of an entry of compile_commands.json."""
    command = shlex.split(entry["command"])
    definitions = [word for word in command if word.startswith("-D")]
    search_path = [word for word in command if word.startswith("-I")]
    search_path += [a + b for a, b in itertools.pairwise(command) if a == "-isystem"]
    language = []
    if entry["file"].endswith(".cu"):
        nvcc = next(word for word in command if word.endswith("nvcc"))
        toolkit = Path(nvcc).resolve().parent.parent
        language = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib"]
        language += [f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"]
    return Source(Path(entry["file"]), tuple(language), tuple(definitions), tuple(search_path))


@functools.cache
def read(file: Path) -> bytes:
    return file.read_bytes()


@functools.cache
def direct_includes(file: Path, folders: tuple[Path, ...]) -> list[Path]:
    """The files in `folders` that this one may include, whatever the conditions around them."""
    names = re.findall(rb'^\s*#\s*include\s*["<](.+?)[">]', read(file), re.MULTILINE)
    candidates = [folder / name.decode() for name in names for folder in (file.parent, *folders)]
    return [candidate.resolve() for candidate in candidates if candidate.is_file()]


def inputs(source: Source) -> set[Path]:
    """The file, and the headers it reaches that are Baton's own or generated."""
    folders = [Path(re.sub("^-I|^-isystem", "", flag)) for flag in source.search_path]
    own = tuple(
        folder
        for flag, folder in zip(source.search_path, folders, strict=True)
        if (flag.startswith("-I") or folder.is_relative_to(ROOT))
        and not folder.is_relative_to(ENVIRONMENTS)
    )
    found, pending = {source.file}, [source.file]
    while pending:
        new = set(direct_includes(pending.pop(), own)) - found
        found |= new
        pending += new
    return found


@functools.cache
def installed_packages() -> list[str]:
    """Stands for the tools and for the libraries' headers."""
    records = (ENVIRONMENTS.glob(f"{name}/conda-meta/*.json") for name in ("build", "cuda", "lint"))
    return sorted(record.name for record in itertools.chain(*records))


def fingerprint(words: Iterable[object], files: Iterable[Path]) -> str:
    digest = hashlib.sha256(repr([installed_packages(), *words]).encode())
    for file in sorted(files):
        digest.update(bytes(file) + hashlib.sha256(read(file)).digest())
    return digest.hexdigest()[:32]


def compile_once(stem: Path, source: Source, *options: str) -> Path:
    """Compiles `source` into STEM.FINGERPRINT, unless that exists. Runs may overlap."""
    command = [str(LLVM / "bin/clang++"), *source.flags(), *options, str(source.file)]
    output = stem.with_suffix("." + fingerprint(command, inputs(source)))
    with stem.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([*command, "-o", output], check=True)
            for outdated in set(stem.parent.glob(f"{stem.name}.*")) - {output}:
                outdated.unlink()
    return output


def compile_plugin(cache: Path) -> Path:
    source = Source(PLUGIN, (), ("-DNDEBUG",), (f"-isystem{LLVM}/include",))
    return compile_once(cache / "plugin", source, "-shared", "-fPIC", "-nostdlib")


def precompile_libraries(cache: Path, users: list[Source]) -> Path:
    """One precompiled header for all of `users`, which are in the same language."""
    language = users[0].language
    definitions = set.intersection(*(set(user.definitions) for user in users))
    search_path = {flag for user in users for flag in user.search_path}
    source = Source(
        LIBRARY_HEADERS, language, tuple(sorted(definitions)), tuple(sorted(search_path))
    )
    # clang-tidy sets up the analyzer, and the two must agree.
    options = ["-Xclang", "-setup-static-analyzer", "-fpch-instantiate-templates", "-w"]
    # The fingerprint covers the contents. Generated headers get new dates without changing.
    options += ["-Xclang", "-fno-pch-timestamp"]
    options += ["-S", "-Xclang", "-emit-pch"] if language else ["-xc++-header"]
    return compile_once(cache / ("cuda" if language else "cxx"), source, *options)


def choose(sources: list[Source], names: list[str]) -> list[Source]:
    """The sources named. A header is checked through one source that includes it."""
    chosen = []
    for file in (Path(name).resolve() for name in names):
        by_likeness = sorted(sources, key=lambda s: (s.file != file, s.file.stem != file.stem))
        source = next((source for source in by_likeness if file in inputs(source)), None)
        if source is None:
            sys.exit(f"clang-tidy: {file} is not part of the build")
        chosen.append(source)
    return list(dict.fromkeys(chosen))


def check(sources: list[Source], everything: list[Source], cache: Path) -> int:
    """Prints the findings, and returns how many of the sources have some."""
    # Before the checks, so that a file which is edited meanwhile is checked again next time.
    tools = {CONFIG, PLUGIN, LIBRARY_HEADERS, Path(__file__).resolve()}
    marks = {s: cache / "passed" / fingerprint(s.flags(), inputs(s) | tools) for s in sources}
    changed = [source for source in sources if not marks[source].exists()]
    changed.sort(key=lambda source: -len(read(source.file)))

    def passes(source: Source) -> bool:
        command = [str(LLVM / "bin/clang-tidy"), "--quiet", f"--config-file={CONFIG}"]
        command += [f"--load={plugin.result()}", str(source.file), "--", *source.flags()]
        command += ["-Xclang", "-include-pch", "-Xclang", str(headers[source.language].result())]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            marks[source].touch()
        else:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    failures = 0
    if changed:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            plugin = pool.submit(compile_plugin, cache)
            headers = {
                language: pool.submit(
                    precompile_libraries, cache, [s for s in everything if s.language == language]
                )
                for language in {source.language for source in changed}
            }
            failures = list(pool.map(passes, changed)).count(False)
    unchanged = len(sources) - len(changed)
    print(f"clang-tidy: {len(sources)} files, {unchanged} unchanged, {failures} with findings")
    return failures


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    sources = [parse_command(e) for e in entries if not Path(e["file"]).is_relative_to(build)]
    cache = build / "clang-tidy"
    (cache / "passed").mkdir(parents=True, exist_ok=True)
    return 1 if check(choose(sources, sys.argv[2:]) or sources, sources, cache) else 0


if __name__ == "__main__":
    sys.exit(main())
