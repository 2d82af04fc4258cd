"""Starts real `baton` processes for tests and benchmarks, and finds the models they serve.

Needs only the standard library and httpx, so it also runs on a bare GPU host.
"""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

REPOSITORY = Path(__file__).resolve().parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "distilbert/distilgpt2"

START_SECONDS = 300
STOP_SECONDS = 60
REQUEST_SECONDS = 300

_READY_LINE = re.compile(
    r"^Baton (?:is serving (?P<served>.+)|worker for (?P<worker>.+)|router)"
    r" at (?P<url>https?://\S+) \(gRPC (?P<grpc>\S+)\)$",
    re.MULTILINE,
)
_SAMPLE = re.compile(r"^(?P<name>[\w:]+)(?:\{(?P<labels>.*)\})? (?P<value>\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_MODEL_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt"]

Argument = str | int | float | Path


def baton_binary() -> Path:
    return Path(os.environ.get("BATON_TEST_BINARY", REPOSITORY / "build/bin/baton"))


def device() -> str:
    return os.environ.get("BATON_TEST_DEVICE", "cpu")


def find_model(repo_id: str) -> Path:
    """The folder of a real model: under BATON_TEST_MODELS, else cached, else downloaded."""
    if root := os.environ.get("BATON_TEST_MODELS"):
        for name in (repo_id.split("/")[-1], repo_id):
            if (Path(root) / name).is_dir():
                return Path(root) / name

    from huggingface_hub import snapshot_download

    with contextlib.suppress(FileNotFoundError):
        folder = Path(
            snapshot_download(repo_id, allow_patterns=_MODEL_FILES, local_files_only=True)
        )
        if any(folder.glob("*.safetensors")) and (folder / "tokenizer.json").exists():
            return folder
    return Path(snapshot_download(repo_id, allow_patterns=_MODEL_FILES))


def write_dummy_model(folder: Path, **overrides: object) -> Path:
    """Writes the config.json of a tiny Llama, which is all that `--load-format dummy` needs."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "torch_dtype": "bfloat16",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


def raise_open_file_limit() -> int:
    """Lets this process open as many files as the host allows, and returns that number."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)


@dataclass(frozen=True)
class Server:
    """A running `baton serve`, `baton router` or `baton worker`."""

    process: subprocess.Popen[bytes]
    model: str  # The served name; empty for a router.
    url: str  # http://HOST:PORT, or https://
    grpc_target: str  # HOST:PORT
    http: httpx.Client  # Takes paths relative to `url`.
    log_path: Path

    def log(self) -> str:
        """Standard error so far."""
        return self.log_path.read_text(errors="replace")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `name` that have `labels`. KeyError if `name` has none."""
        text = self.http.get("/metrics").raise_for_status().text
        samples = [sample for sample in _SAMPLE.finditer(text) if sample["name"] == name]
        if not samples:
            raise KeyError(f"/metrics has no {name}")
        return sum(
            float(sample["value"])
            for sample in samples
            if labels.items() <= dict(_LABEL.findall(sample["labels"] or "")).items()
        )

    def wait_for_metric(self, name: str, value: float, **labels: str) -> None:
        def has_value() -> bool:
            try:
                return self.metric(name, **labels) == value
            except KeyError:  # A counter with labels appears when it first counts.
                return False

        wait_until(has_value, f"{name} to be {value}")


def _wait_for_ready_line(process: subprocess.Popen[bytes], output: Path) -> re.Match[str]:
    def ready_line() -> re.Match[str] | None:
        return _READY_LINE.search(output.read_text(errors="replace"))

    wait_until(lambda: ready_line() or process.poll() is not None, "baton to start", START_SECONDS)
    line = ready_line()
    if line is None:
        raise RuntimeError(f"baton exited with status {process.returncode} before it was ready")
    return line


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise


@contextlib.contextmanager
def start(
    *arguments: Argument, env: Mapping[str, str] | None = None, launcher: Sequence[str] = ()
) -> Iterator[Server]:
    """Runs `baton ARGUMENTS...` from when it is ready until the block ends, then sends SIGINT.

    Ports are free ones unless the arguments name them. `env` adds to the environment, and
    `launcher` is a command that executes the rest. The log is shown if the start or the block
    fails.
    """
    command = [str(argument) for argument in (*launcher, baton_binary(), *arguments)]
    for flag in ("--port", "--grpc-port"):
        if flag not in command:
            command += [flag, "0"]
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        output, log = Path(folder, "stdout"), Path(folder, "stderr")
        with output.open("wb") as stdout, log.open("wb") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **(env or {})},
            )
        try:
            line = _wait_for_ready_line(process, output)
            with httpx.Client(
                base_url=line["url"],
                timeout=REQUEST_SECONDS,
                limits=httpx.Limits(max_connections=None),
                trust_env=False,
            ) as http:
                model = line["served"] or line["worker"] or ""
                yield Server(process, model, line["url"], line["grpc"], http, log)
        except BaseException:
            print(" ".join(command), log.read_text(errors="replace"), sep="\n", file=sys.stderr)
            raise
        finally:
            _stop(process)


def serve(
    model: str | Path, *flags: Argument, env: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Server]:
    """`baton serve MODEL FLAGS...`, on the device in BATON_TEST_DEVICE unless a flag names one."""
    device_flags = () if "--device" in flags else ("--device", device())
    return start("serve", model, *device_flags, *flags, env=env)
