"""Holds the include rules of docs/architecture.md, also through included headers."""

import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MAY_INCLUDE = {
    "proto": set(),
    "kernels": set(),
    "worker": {"kernels", "proto"},
    "router": {"proto"},
    "services": {"router", "worker", "kernels", "proto"},
}
PURE = ("worker/scheduler/", "router/dispatch/", "worker/transfer/handoff")
SOURCES = sorted(
    path.relative_to(ROOT).as_posix()
    for layer in MAY_INCLUDE
    for path in (ROOT / layer).rglob("*")
    if path.suffix in {".h", ".cc", ".cu", ".cuh"}
)

NETWORK = r"grpc(pp|\+\+)?/.*|.*\.grpc\.pb\.h|boost/(beast|asio).*|prometheus/.*|curl/.*"
CUDA = r"(cuda|cublas|cub/|cutlass/|cute/|thrust/|nccl|nvml|cooperative_groups|mma\.h).*|.*\.cuh"
UCX = r"uc[mpst]/.*"
PROTOBUF = r"google/protobuf/.*|.*\.pb\.h"
# <chrono> is allowed for its types, since time is an argument; a test below looks for its clocks.
IMPURE = (
    r"ctime|time\.h|absl/time/clock\.h|random|absl/random/.*"
    r"|thread|future|stop_token|pthread\.h|atomic|mutex|shared_mutex|condition_variable"
    r"|semaphore|latch|barrier|absl/synchronization/.*"
    r"|iostream|fstream|cstdio|stdio\.h|filesystem|unistd\.h|fcntl\.h|sys/.*|absl/log/log\.h"
)


@functools.cache
def includes(source: str) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', (ROOT / source).read_text(), re.MULTILINE)


def reachable(source: str) -> set[str]:
    seen: set[str] = set()
    pending = [source]
    while pending:
        found = set(includes(pending.pop())) - seen
        seen |= found
        pending += [header for header in found if header in SOURCES]
    return seen


def layer_of(header: str) -> str:
    folder = header.split("/")[0]
    return "proto" if folder == "baton" else folder


def test_every_layer_and_pure_folder_has_sources() -> None:
    for folder in (*MAY_INCLUDE, *PURE):
        assert any(source.startswith(folder) for source in SOURCES), folder


def test_includes_follow_the_arrows() -> None:
    wrong = [
        f"{source} includes {header}"
        for source in SOURCES
        for header in includes(source)
        if layer_of(header) in {*MAY_INCLUDE, "tests", ".."}
        and layer_of(header) not in {layer_of(source), *MAY_INCLUDE[layer_of(source)]}
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("forbidden", "inside", "but_not"),
    [
        pytest.param(NETWORK, ("",), ("services/",), id="network libraries only in services"),
        pytest.param(CUDA, ("",), ("kernels/cuda/",), id="CUDA only in kernels/cuda"),
        pytest.param(UCX, ("",), ("worker/transfer/",), id="UCX only in worker/transfer"),
        pytest.param(UCX, PURE, (), id="no UCX in the hand-off protocol"),
        pytest.param(IMPURE, PURE, (), id="no clock, thread, lock or I/O in pure folders"),
        pytest.param(
            PROTOBUF,
            ("worker/scheduler/", "worker/model/", "kernels/"),
            (),
            id="plain structs below the engine",
        ),
    ],
)
def test_libraries_stay_in_their_folders(
    forbidden: str, inside: tuple[str, ...], but_not: tuple[str, ...]
) -> None:
    wrong = [
        f"{source} reaches {header}"
        for source in SOURCES
        if source.startswith(inside) and not source.startswith(but_not)
        for header in sorted(reachable(source))
        if re.fullmatch(forbidden, header)
    ]
    assert wrong == []


def test_pure_folders_read_no_clock() -> None:
    wrong = [
        source
        for source in SOURCES
        if source.startswith(PURE) and re.search(r"::now\s*\(", (ROOT / source).read_text(), re.I)
    ]
    assert wrong == []
