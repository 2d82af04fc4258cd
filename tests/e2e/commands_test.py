"""The command line: flags, variables, errors, and the commands that are no servers."""

import json
import os
import pty
import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of, output_of, run
from tests.support.server import (
    CHAT_MODEL,
    Server,
    baton_binary,
    find_model,
    serve,
    start,
    write_dummy_model,
)

COMMANDS = [
    *("serve", "router", "worker", "status", "drain", "chat"),
    *("pull", "tokenize", "perplexity", "quantize", "bench"),
]
GREEDY = ("--temperature", "0", "--max-tokens", "8")


@pytest.fixture
def taken_port() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def closed_address() -> Iterator[str]:
    """An address that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_version_and_help() -> None:
    assert re.fullmatch(r"baton \d+\.\d+\.\d+\n", output_of("--version"))
    assert set(COMMANDS) <= set(output_of("--help").split())
    serve_help = output_of("serve", "--help")
    assert "8000" in serve_help
    assert "{false}" not in serve_help
    assert "Required" not in serve_help
    assert output_of("quantize", "--help").count("Required") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "a command is missing"),
        ("srve", "did you mean serve?"),
        ("serve --max-modle-len 512", "did you mean --max-model-len?"),
        ("serve --max_model_len=512", "did you mean --max-model-len?"),
        ("serve --gpu-memory 0.5", "did you mean --gpu-memory-utilization?"),
        ("serve --model owner/name", "write MODEL without a flag"),
        ("router --dtype half", "it goes after serve or worker or perplexity or quantize"),
        ("--port 8001 serve", "it goes after serve or router or worker"),
        ("run owner/name", "the commands are serve, router, worker,"),
        ("chat why is that", "if it is part of MESSAGE, put that in quotes"),
        ("serve one two", "unknown argument 'two'"),
        ("serve --port 70000", "--port: expected a whole number from 0 to 65535"),
        ("serve --port", "--port"),
        ("serve --enforce-eager=maybe", "--enforce-eager: expected 1 or 0"),
        ("perplexity ./model", "--text is missing"),
        ("serve --workers 0", "--workers: expected"),
        ("serve --device tpu", "--device: expected one of auto, cpu, cuda"),
        ("serve --gpu-memory-utilization 90", "at most 1"),
        ("serve --gpu-memory-utilization nan", "at most 1"),
        ("serve --metrics-prefix my-", "--metrics-prefix"),
        ("worker", "MODEL is missing"),
        ("router", "--worker is missing"),
        ("router --worker localhost", "HOST:PORT"),
        ("router --worker dns://localhost:50051", "dns:///NAME:PORT"),
        ("router --worker dns:///localhost", "dns:///NAME:PORT"),
        ("router --worker ::1:50051", "HOST:PORT"),
        ("serve --routing random", "--routing: expected one of"),
        ("serve --worker-timeout 0", "--worker-timeout: expected seconds"),
        ("serve --drain-timeout inf", "--drain-timeout: expected seconds"),
        ("serve --outage-timeout 5s", "--outage-timeout: expected seconds"),
        ("serve --swap-space -1", "--swap-space: expected GiB"),
        ("serve --roles prefill,encode", "--roles: expected one of both, prefill, decode"),
        ("serve --roles prefill,decode --workers 3", "--roles names 2 workers"),
        ("serve --role prefill", "did you mean --roles?"),
        ("drain", "WORKER is missing"),
        ("status --target dns:///localhost:50051", "HOST:PORT"),
        ("chat --target http://localhost:8000", "HOST:PORT"),
    ],
)
def test_usage_errors(arguments: str, message: str) -> None:
    result = run(*arguments.split())
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("BATON_PORT", "tcp://10.0.0.1:8000"),  # As Kubernetes sets it for a Service named baton.
        ("BATON_ENFORCE_EAGER", "maybe"),
        ("BATON_DTYPE", "int3"),
    ],
)
def test_bad_variable_is_named(variable: str, value: str) -> None:
    assert variable in error_of("serve", env={variable: value})


def test_variables_configure_serve_and_flags_win(dummy_model: Path) -> None:
    env = {
        "BATON_MODEL": str(dummy_model),
        "BATON_LOAD_FORMAT": "dummy",
        "BATON_SERVED_MODEL_NAME": "from the environment",
        "BATON_MAX_MODEL_LEN": "100",
        "BATON_KV_CACHE_TOKENS": "0512",
        "BATON_NO_ENABLE_PREFIX_CACHING": "true",
        "BATON_METRICS_PREFIX": "vllm:",
        "BATON_DTYPE": "",
        # Overridden for the router, and not meant for its workers.
        "BATON_PORT": "tcp://10.0.0.1:8000",
    }
    with start("serve", "--device", "cpu", "--max-model-len", 200, env=env) as server:
        assert server.model == "from the environment"
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 200
        for _ in range(2):
            request = {"model": server.model, "prompt": "a" * 100, "max_tokens": 1}
            server.http.post("/v1/completions", json=request).raise_for_status()
        assert server.metric("vllm:kv_cache_capacity_tokens") == 512
        assert server.metric("vllm:prefix_cache_hits_total") == 0


@pytest.mark.parametrize("command", ["serve", "worker"])
@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_taken_port_is_noticed_before_the_model(command: str, flag: str, taken_port: int) -> None:
    error = error_of(command, "./no-such-model", *FREE_PORTS, flag, taken_port)
    assert f":{taken_port}" in error
    assert f"another {flag}" in error
    assert "no-such-model" not in error


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_missing_gpu(command: str, dummy_model: Path) -> None:
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    error = error_of(command, dummy_model, *FREE_PORTS, "--device", "cuda", env=hidden)
    assert "--device cpu" in error


@pytest.mark.parametrize(
    ("files", "config", "cause"),
    [
        ({}, {"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "Mamba"),
        ({"model.safetensors": b'\x40\0\0\0\0\0\0\0{"a":'}, {}, "model.safetensors"),
        ({"config.json": b'{"vocab_size": '}, {}, "config.json"),
    ],
    ids=["architecture", "truncated weights", "truncated config"],
)
def test_bad_model_ends_serve_with_its_cause(
    tmp_path: Path, files: dict[str, bytes], config: dict[str, object], cause: str
) -> None:
    write_dummy_model(tmp_path, **config)
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    assert cause in error_of("serve", tmp_path, *FREE_PORTS, "--device", "cpu")


@pytest.mark.parametrize(
    ("entry", "model", "advice"),
    [
        ("notes.txt", ".", "name the folder that holds config.json"),
        ("model.safetensors", "model.safetensors", "name the folder that holds config.json"),
        ("adapter_config.json", ".", "add --lora-modules"),
        ("snapshots", ".", "write owner/name"),
    ],
)
def test_a_path_that_is_no_model(tmp_path: Path, entry: str, model: str, advice: str) -> None:
    (tmp_path / entry).touch()
    assert advice in error_of("serve", tmp_path / model, *FREE_PORTS, "--device", "cpu")


def test_refused_tokenizer_ends_serve(tmp_path: Path) -> None:
    tokenizer = {"model": {"type": "WordPiece", "vocab": {"a": 0}}}
    (write_dummy_model(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    error = error_of("serve", tmp_path, *FREE_PORTS, *DUMMY_FLAGS, "--device", "cpu")
    assert "WordPiece" in error.splitlines()[-1]


def test_missing_folder_and_bad_template(dummy_model: Path, tmp_path: Path) -> None:
    assert "absent" in error_of("serve", tmp_path / "absent", *FREE_PORTS)
    error = error_of("serve", dummy_model, *FREE_PORTS, "--chat-template", tmp_path / "t.jinja")
    assert "--chat-template: cannot open" in error
    error = error_of("serve", dummy_model, *FREE_PORTS, "--chat-template", "{% if %}")
    assert "--chat-template" in error
    assert "line 1" in error


def test_chat_template_as_windows_saves_it(dummy_model: Path, tmp_path: Path) -> None:
    template = tmp_path / "my template.jinja"
    template.write_bytes(b"\xef\xbb\xbf<\r\n{{ messages[0].content }}>\r\n")
    with serve(dummy_model, *DUMMY_FLAGS, "--chat-template", template) as server:
        request = {"messages": [{"role": "user", "content": "hi"}]}
        assert bytes(server.http.post("/tokenize", json=request).json()["tokens"]) == b"<\nhi>"


def test_tokenize_needs_no_weights_and_matches_tokenizers(tmp_path: Path) -> None:
    from tokenizers import Tokenizer, processors

    reference = Tokenizer.from_file(str(find_model(CHAT_MODEL) / "tokenizer.json"))
    reference.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    reference.save(str(tmp_path / "tokenizer.json"))
    text = "Héllo, wörld 🌍\r\n  two\n"
    ids = reference.encode(text).ids

    assert output_of("tokenize", tmp_path, stdin=text).split() == [str(id) for id in ids]
    assert output_of("tokenize", tmp_path, "--no-special") == "\n"
    plain = json.loads(output_of("tokenize", tmp_path, "--json", "--no-special", stdin=text))
    assert plain == {"tokens": ids[1:], "count": len(ids) - 1}
    assert "not UTF-8 at byte 3" in error_of("tokenize", tmp_path, stdin="caf\udce9")


def test_tokenize_refuses_a_model_without_a_tokenizer(dummy_model: Path) -> None:
    assert "tokenizer.json" in error_of("tokenize", dummy_model, stdin="text")


def test_pull_prints_the_cached_folder(tmp_path: Path) -> None:
    commit = "1" * 40
    repository = tmp_path / "models--owner--name"
    snapshot = write_dummy_model(repository / "snapshots" / commit)
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (snapshot / name).write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    env = {"HF_HUB_CACHE": str(tmp_path)}

    assert output_of("pull", "owner/name", "--revision", "v1", env=env) == f"{snapshot}\n"
    assert "owner/other" in error_of("pull", "owner/other", env=env)


def http_answer(server: Server, *turns: tuple[str, str]) -> str:
    messages = [{"role": role, "content": content} for role, content in turns]
    request = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 8}
    reply = server.http.post("/v1/chat/completions", json=request).raise_for_status().json()
    return str(reply["choices"][0]["message"]["content"])


def test_chat_answers_an_argument_or_a_pipe(chat_server: Server) -> None:
    question = "What is the capital of France?"
    expected = http_answer(chat_server, ("system", "Be brief."), ("user", question))
    assert "Paris" in expected
    flags = ("--target", chat_server.grpc_target, "--system-prompt", "Be brief.", *GREEDY)
    assert output_of("chat", question, *flags) == expected + "\n"
    assert output_of("chat", *flags, stdin=f"\ufeff{question}\r\n") == expected + "\n"
    assert "no message" in error_of("chat", *flags)
    assert "other" in error_of("chat", "Hi", *flags, "--model", "other")


def test_chat_at_a_terminal_keeps_history(chat_server: Server) -> None:
    first, second = ("user", "My name is Ada."), ("user", "What is my name?")
    greeting = http_answer(chat_server, first)
    remembered = http_answer(chat_server, first, ("assistant", greeting), second)
    forgotten = http_answer(chat_server, second)
    assert remembered != forgotten

    keyboard, terminal = pty.openpty()
    try:
        too_long = "1 " * 600
        lines = [first[1], too_long, second[1], "/clear", second[1], "/exit"]
        os.write(keyboard, "".join(f"{line}\n" for line in lines).encode())
        result = subprocess.run(
            [baton_binary(), "chat", "--target", chat_server.grpc_target, *GREEDY],
            stdin=terminal,
            capture_output=True,
            text=True,
            check=True,
        )
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert result.stdout == f"{greeting}\n{remembered}\n{forgotten}\n"
    assert "512" in result.stderr


@pytest.mark.parametrize("command", ["chat", "bench", "status", "drain 127.0.0.1:1"])
def test_clients_name_an_unreachable_target(command: str, closed_address: str) -> None:
    assert closed_address in error_of(*command.split(), env={"BATON_TARGET": closed_address})


def test_clients_tell_what_else_the_target_is(dummy_model: Path, chat_server: Server) -> None:
    http_port = chat_server.url.removeprefix("http://")
    assert "not its HTTP port" in error_of("status", "--target", http_port)
    with start("worker", dummy_model, *DUMMY_FLAGS, "--device", "cpu") as worker:
        assert "may be a worker" in error_of("chat", "Hi", "--target", worker.grpc_target)


def test_bench_reports_what_the_server_counted(dummy_model: Path) -> None:
    with serve(dummy_model, *DUMMY_FLAGS) as server:
        flags = ("--target", server.grpc_target, "--num-prompts", 6, "--output-len", 5)
        report = json.loads(output_of("bench", *flags, "--input-len", 20, "--json"))
        assert (report["completed"], report["output_tokens"]) == (6, 30)
        assert server.metric("baton_prompt_tokens_total") == report["input_tokens"] == 120
        assert run("bench", *flags, "--input-len", 5000).returncode == 1
