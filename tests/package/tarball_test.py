"""The tarball and `cmake --install`, on a host that has no checkout and no build environment."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import server as servers
from tests.support.clients import post
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS
from tests.support.server import CHAT_MODEL, REPOSITORY, find_model

BUILD = REPOSITORY / "build"
ENVIRONMENT = REPOSITORY / ".env/build"
GLIBC = re.compile(r"ld-linux.*|lib(c|dl|m|pthread|resolv|rt|util|nss_\w+)[.-].*")
DRIVER = re.compile(r"lib(cuda|nvidia-ml)\.so.*")


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    script = REPOSITORY / "deploy/package/tarball.sh"
    command = [script, "cpu", BUILD, tmp_path_factory.mktemp("package")]
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.fixture(scope="module")
def unpacked(tarball, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked") / "some where"
    folder.mkdir()
    subprocess.run(["tar", "-xzf", tarball, "--strip-components=1", "-C", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def bare_host():
    """A launcher with no variables, and with an empty folder in the checkout's place.

    Where mount namespaces are not allowed, the checkout stays, and the tests rely on looking at
    what the processes have loaded.
    """
    hide = ["sh", "-c", 'mount -t tmpfs none "$0" && cd / && exec "$@"', str(REPOSITORY)]
    for options in (["--mount"], ["--mount", "--map-root-user"]):
        launcher = ["unshare", *options, *hide, "env", "-i"]
        probe = subprocess.run([*launcher, "test", "!", "-e", ENVIRONMENT], capture_output=True)
        if probe.returncode == 0:
            return launcher
    return ["env", "--chdir=/", "-i"]


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def mapped_libraries(process: psutil.Process) -> set[Path]:
    return {Path(area.path) for area in process.memory_maps() if ".so" in Path(area.path).name}


def assert_self_contained(prefix: Path) -> None:
    """Each library, loaded as the program would load it, needs only glibc and the GPU's driver."""
    private = prefix / "lib/baton/lib"
    for file in (prefix / "bin/baton", *prefix.glob("lib/*.so"), *private.glob("ucx/*.so.0")):
        listing = subprocess.check_output(["ldd", file], text=True, env={"PATH": os.defpath})
        needed = re.findall(r"(\S+) => (.*?)(?: \(0x\w+\))?$", listing, re.MULTILINE)
        assert needed
        for name, path in needed:
            if not (GLIBC.fullmatch(name) or DRIVER.fullmatch(name)):
                assert Path(path).resolve().is_relative_to(private), (file, name, path)


def test_the_tarball_is_small_and_has_a_checksum(tarball):
    assert re.fullmatch(r"baton-\d+\.\d+\.\d+-linux-x86_64-cpu\.tar\.gz", tarball.name)
    assert tarball.stat().st_size < 100e6
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    assert Path(f"{tarball}.sha256").read_text() == f"{digest}  {tarball.name}\n"


def test_it_holds_the_protos_and_licences(unpacked):
    for proto in (REPOSITORY / "proto/baton/v1").glob("*.proto"):
        shipped = unpacked / "share/baton/proto/baton/v1" / proto.name
        assert shipped.read_text() == proto.read_text()
    licences = {path.name: path for path in (unpacked / "share/baton/licenses").iterdir()}
    assert {"baton", "libgrpc", "openssl", "ucx", "libstdcxx", "nlohmann_json", "xgrammar"} <= set(
        licences
    )
    for name, folder in licences.items():
        assert [file for file in files_in(folder) if file.name != "PACKAGE"], name


def test_nothing_in_it_refers_to_the_build_environment(unpacked):
    assert_self_contained(unpacked)
    assert [file for file in files_in(unpacked) if bytes(ENVIRONMENT) in file.read_bytes()] == []
    for path in unpacked.rglob("*"):
        assert path.resolve(strict=True).is_relative_to(unpacked)
    assert b".symtab" not in (unpacked / "bin/baton").read_bytes()


def test_it_serves_a_real_model_through_a_link(unpacked, bare_host, tmp_path, monkeypatch):
    (tmp_path / "baton").symlink_to(unpacked / "bin/baton")
    monkeypatch.setenv("BATON_TEST_BINARY", str(tmp_path / "baton"))
    flags = ["--device", "cpu", "--max-model-len", 128, "--kv-cache-tokens", 256]
    with servers.start("serve", find_model(CHAT_MODEL), *flags, launcher=bare_host) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = post(server, "/v1/chat/completions", messages=messages, temperature=0, max_tokens=9)
        assert "Paris" in reply["choices"][0]["message"]["content"]

        router = psutil.Process(server.process.pid)
        loaded = set().union(*map(mapped_libraries, [router, *router.children()]))
        foreign = {path for path in loaded if not path.is_relative_to(unpacked)}
        assert [path for path in foreign if not GLIBC.fullmatch(path.name)] == []


def test_ucx_finds_its_modules_and_settings(
    unpacked, bare_host, dummy_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATON_TEST_BINARY", str(unpacked / "bin/baton"))
    file = unpacked / "lib/baton/etc/ucx/ucx.conf"
    settings = file.read_text()
    assert settings.startswith("UCX_MEM_EVENTS=n\n")
    # A setting whose effect can be seen shows that the file is read.
    file.write_text(f"UCX_LOG_LEVEL=info\nUCX_LOG_FILE={tmp_path}/ucx.log\n{settings}")
    flags = [*DUMMY_FLAGS, "--device", "cpu"]
    try:
        with servers.start("worker", dummy_model, *flags, launcher=bare_host) as worker:
            loaded = mapped_libraries(psutil.Process(worker.process.pid))
    finally:
        file.write_text(settings)
    assert "UCX" in (tmp_path / "ucx.log").read_text()
    names = {path.name.split(".")[0] for path in loaded if path.is_relative_to(unpacked)}
    assert {"libuct_cma", "libuct_ib", "libuct_ib_mlx5", "libibverbs"} <= names


@pytest.mark.skipif("BATON_TEST_MODELS" in os.environ, reason="this host has no network")
def test_it_downloads_with_the_hosts_certificates(unpacked, bare_host, tmp_path):
    passed_on = [f"{k}={v}" for k, v in os.environ.items() if re.match("(?i)HF_HUB_|.*_proxy$", k)]
    command = [*bare_host, *passed_on, f"HF_HOME={tmp_path}", f"HF_HUB_CACHE={tmp_path}"]
    command += [unpacked / "bin/baton", "tokenize", "openai-community/gpt2"]
    result = subprocess.run(command, input="Hello world", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"\d+", result.stdout) == ["15496", "995"]


@pytest.mark.skipif(not (BUILD / "lib/libbaton_cuda.so").exists(), reason="CUDA is not built")
def test_cmake_install_adds_the_cuda_libraries(bare_host, dummy_model, tmp_path):
    command = [ENVIRONMENT / "bin/cmake", "--install", BUILD, "--prefix", "/opt/baton", "--strip"]
    subprocess.run(command, env=os.environ | {"DESTDIR": str(tmp_path)}, check=True)
    prefix = tmp_path / "opt/baton"
    try:
        # The tarball holds these files, compressed.
        assert sum(file.stat().st_size for file in files_in(prefix)) < 1e9
        assert_self_contained(prefix)
        assert (prefix / "share/baton/proto/baton/v1/inference.proto").exists()
        assert (prefix / "lib/baton/lib/libnccl.so.2").exists()
        assert (prefix / "lib/baton/lib/ucx/libuct_cuda.so.0").exists()

        # With every GPU hidden, the module must load and then find none.
        command = [*bare_host, "CUDA_VISIBLE_DEVICES=", prefix / "bin/baton", "worker", dummy_model]
        command += [*DUMMY_FLAGS, *FREE_PORTS, "--device", "cuda"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert re.search("CUDA driver|no CUDA-capable device", result.stderr), result.stderr
    finally:
        shutil.rmtree(prefix)
