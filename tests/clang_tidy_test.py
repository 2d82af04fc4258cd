"""The shortcuts of cmake/clang_tidy.py lose no finding."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.skipif(
    not (ROOT / ".env/lint/installed.yml").exists(), reason="./dev lint has not installed its tools"
)

# A comment names the check that must report its line, and no other line may be reported.
HEADER = """\
#pragma once
#include <string>
#define TWICE(x) x * 2  // bugprone-macro-parentheses
inline int* Nothing() { return 0; }  // modernize-use-nullptr
inline bool IsEmpty(const std::string& s) { return s == ""; }  // readability-container-size-empty
// Only the instantiation shows this one.
template <typename T>
double Half(T count) { return 1.0 * (count / 2); }  // bugprone-integer-division
"""
TEST = """\
#include <memory>
#include <vector>
#include <vector>  // readability-duplicate-include
#include "baton/v1/inference.pb.h"
#include "gmock/gmock.h"
#include "worker/planted.h"
using ::testing::Pointee;  // misc-unused-using-decls
namespace std {
struct Planted {};  // bugprone-std-namespace-modification
}
// To see that this is only read, the check must look into the library's template.
auto Copy(std::string text) {  // performance-unnecessary-value-param
  return std::make_unique<std::string>(text);
}
size_t Size(baton::v1::GenerateRequest request) {  // performance-unnecessary-value-param
  return request.ByteSizeLong();
}
TEST(Planted, InsideMacros) {
  std::string text = "a";
  const std::string other = std::move(text);
  EXPECT_TRUE(IsEmpty(text));  // bugprone-use-after-move
  EXPECT_EQ(other.size(), Half(2));
  int count = 0;
  if ((count = 1)) return;  // bugprone-assignment-in-if-condition
}
void Long() {  // readability-function-size
"""
KERNEL = """\
__global__ void Halve(float* out, int count) {
  out[threadIdx.x] = 1.0f * (count / 2);  // bugprone-integer-division
}
"""


class Tree:
    """Extra source files, compiled like the real ones and sharing their precompiled headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        entries = json.loads((ROOT / "build/compile_commands.json").read_text())
        self.entries = [e for e in entries if not Path(e["file"]).is_relative_to(ROOT / "build")]
        for name in ("build", "worker"):
            (folder / name).mkdir()
        (ROOT / "build/clang-tidy").mkdir(exist_ok=True)
        (folder / "build/clang-tidy").symlink_to(ROOT / "build/clang-tidy")

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)

    def lint(self, name: str, like: str) -> subprocess.CompletedProcess[str]:
        model = next((entry for entry in self.entries if entry["file"].endswith(like)), None)
        if model is None:
            pytest.skip(f"the build has no {like}")
        entry = {"file": str(self.folder / name), "command": model["command"]}
        build = self.folder / "build"
        (build / "compile_commands.json").write_text(json.dumps([*self.entries, entry]))
        command = [sys.executable, ROOT / "cmake/clang_tidy.py", build, entry["file"]]
        return subprocess.run(command, capture_output=True, text=True)


def reported(result: subprocess.CompletedProcess[str]) -> set[tuple[str, int, str]]:
    found = re.findall(r"([\w.]+):(\d+):\d+: error: .*\[([\w-]+)", result.stdout)
    return {(name, int(line), check) for name, line, check in found}


def planted(name: str, text: str) -> set[tuple[str, int, str]]:
    matches = (re.search(r"  // (\w+-[\w-]+)$", line) for line in text.splitlines())
    return {(name, number, match[1]) for number, match in enumerate(matches, 1) if match}


def test_findings_in_a_test_and_its_header_are_reported(tmp_path):
    tree = Tree(tmp_path)
    tree.write("worker/planted.h", HEADER)
    tree.write("planted_test.cc", TEST + "  Nothing();\n" * 121 + "}\n")
    result = tree.lint("planted_test.cc", like="router_test.cc")
    assert result.returncode == 1
    assert reported(result) == planted("planted.h", HEADER) | planted("planted_test.cc", TEST)


def test_a_finding_in_device_code_is_reported(tmp_path):
    tree = Tree(tmp_path)
    tree.write("planted.cu", KERNEL)
    result = tree.lint("planted.cu", like=".cu")
    assert result.returncode == 1
    assert reported(result) == planted("planted.cu", KERNEL)


def test_a_pass_is_remembered_until_an_indirect_header_changes(tmp_path):
    tree = Tree(tmp_path)
    tree.write("user.cc", '#include "worker/outer.h"\n')
    tree.write("worker/outer.h", '#include "inner.h"\n')
    tree.write("worker/inner.h", "inline int* Nothing() { return nullptr; }\n")
    for unchanged in (0, 1):
        result = tree.lint("user.cc", like="router_test.cc")
        assert result.returncode == 0
        assert f"{unchanged} unchanged" in result.stdout

    (ROOT / "cmake/lint/library_headers.h").touch()  # A new date must not spoil what is cached.
    tree.write("worker/inner.h", "inline int* Nothing() { return 0; }\n")
    for _ in range(2):  # A failure is not remembered.
        result = tree.lint("user.cc", like="router_test.cc")
        assert result.returncode == 1
        assert reported(result) == {("inner.h", 1, "modernize-use-nullptr")}
