"""The Python client, installed by pip into a clean environment, and the examples."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.certificates import make_authority
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import REPOSITORY, REQUEST_SECONDS, Server, serve

EXAMPLES = REPOSITORY / "examples"
TOOLS = REPOSITORY / ".env/build/bin"
QUESTION = "What is the capital of France?"


def output_of(*command: object, **variables: str) -> str:
    result = subprocess.run(
        [str(word) for word in command],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=REQUEST_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of a new environment that holds only the client and what it requires."""
    folder = tmp_path_factory.mktemp("venv")
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    output_of(*pip, "install", "--no-compile", f"{REPOSITORY}/clients/python[types]")
    return folder / "bin/python"


def run_script(python: Path, server: Server, script: str, **values: object) -> None:
    """Runs `script`, whose asserts are the test, with `target` and `values` as its variables."""
    lines = ["import asyncio, baton, grpc", "from baton import SamplingParams"]
    lines += [f"{k} = {v!r}" for k, v in {"target": server.grpc_target, **values}.items()]
    output_of(python, "-I", "-c", "\n".join([*lines, textwrap.dedent(script)]))


@pytest.fixture(scope="module")
def answer(chat_server):
    """The greedy answer over HTTP."""
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 64}
    reply = chat_server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    return reply["choices"][0]["message"]["content"]


def test_the_python_examples(python, chat_server, answer):
    target = chat_server.grpc_target
    assert output_of(python, EXAMPLES / "python/chat.py", target, QUESTION) == f"{answer}\n"
    script = EXAMPLES / "python/concurrent_chat.py"
    assert output_of(python, script, target, QUESTION, QUESTION).count("Paris") == 2


def test_the_grpcurl_example(chat_server, answer):
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    output = output_of(EXAMPLES / "grpcurl/chat.sh", chat_server.grpc_target, PATH=path)
    deltas = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(c.get("text", "") for d in deltas for c in d.get("choices", [])) == answer


def test_the_cpp_example(chat_server, answer, tmp_path):
    options = {
        "CMAKE_MAKE_PROGRAM": TOOLS / "ninja",
        "CMAKE_CXX_COMPILER": TOOLS / "x86_64-conda-linux-gnu-g++",
        "CMAKE_PREFIX_PATH": TOOLS.parent,
        "CMAKE_UNITY_BUILD": "ON",  # Parses gRPC's headers once.
    }
    flags = [f"-D{name}={value}" for name, value in options.items()]
    output_of(TOOLS / "cmake", "-GNinja", "-S", EXAMPLES / "cpp", "-B", tmp_path, *flags)
    output_of(TOOLS / "ninja", "-C", tmp_path)
    assert output_of(tmp_path / "chat", chat_server.grpc_target, QUESTION) == f"{answer}\n"


def test_the_client_and_its_examples_are_typed(python, tmp_path):
    mypy = REPOSITORY / ".env/lint/bin/mypy"
    if not mypy.exists():
        pytest.skip("./dev lint has not installed its tools")
    # In strict mode an ignore that is not needed is an error, so each of these must be caught.
    (tmp_path / "mistakes.py").write_text(
        "import baton\n"
        "baton.SamplingParams(max_tokens='1')  # type: ignore[arg-type]\n"
        "baton.Client().chat('Hi', modle='a')  # type: ignore[call-arg]\n"
        "baton.Client().chat('Hi').choices[0].txt  # type: ignore[attr-defined]\n"
    )
    command = [mypy, "--strict", "--config-file=", f"--cache-dir={tmp_path}/cache"]
    command += ["--python-executable", python, "-p", "baton", "-m", "mistakes"]
    for example in (EXAMPLES / "python").glob("*.py"):
        command += ["-m", example.stem]
    output_of(*command, MYPYPATH=f"{tmp_path}:{EXAMPLES}/python")


# Runs the body against each client: `call` and `collect` hide which one it is.
BOTH_CLIENTS = """
import inspect

async def call(result):
    return await result if inspect.isawaitable(result) else result

async def collect(stream):
    return [delta async for delta in stream] if inspect.isasyncgen(stream) else list(stream)

async def code_of(function):
    try:
        await call(function())
    except grpc.RpcError as error:
        return error.code().name
    return "OK"

async def main():
    for Client in (baton.Client, baton.AsyncClient):
{body}

asyncio.run(main())
"""


def with_both_clients(body: str) -> str:
    return BOTH_CLIENTS.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))


def test_every_method(python, chat_server, answer):
    body = """
        client = Client(target)
        [model] = await call(client.models())
        assert (model.name, model.max_model_len) == (name, 512)
        assert len((await call(client.status())).workers) == 1
        assert await call(client.detokenize(await call(client.tokenize("é 🙂")))) == "é 🙂"

        messages = [{"role": "user", "content": question}]
        sampling = SamplingParams(temperature=0, max_tokens=4)
        reply = await call(client.chat(messages, sampling=sampling, model=name))
        text = reply.choices[0].text
        assert text and answer.startswith(text)
        ids = await call(client.tokenize([baton.ChatMessage(**messages[0])]))
        assert len(ids) == reply.usage.prompt_tokens
        assert (await call(client.generate(ids, sampling=sampling))).choices[0].text == text
        for stream in (
            client.chat_stream(baton.Conversation(messages=messages), sampling=sampling),
            client.generate_stream(await call(client.detokenize(ids)), sampling=sampling),
        ):
            deltas = await collect(stream)
            assert "".join(choice.text for delta in deltas for choice in delta.choices) == text
            assert deltas[-1].usage.completion_tokens == 4

        assert await code_of(lambda: client.chat("Hi", model="other")) == "NOT_FOUND"
        assert await code_of(lambda: client.drain("nobody")) == "NOT_FOUND"
        assert await code_of(lambda: client.chat("Hi", timeout=0)) == "DEADLINE_EXCEEDED"
        await call(client.close())
    """
    values = {"name": chat_server.model, "question": QUESTION, "answer": answer}
    run_script(python, chat_server, with_both_clients(body), **values)


def test_leaving_a_stream_cancels_its_request(python, chat_server):
    script = """
        import re, time, urllib.request

        def metric(pattern):
            text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
            return sum(map(float, re.findall(rf"(?m)^baton_{pattern}.* (\\S+)$", text.decode())))

        async def expect_cancelled(count):
            deadline = time.monotonic() + 60
            while metric('request_success_total.*"abort"') != count:
                assert time.monotonic() < deadline
                await asyncio.sleep(0.02)

        async def main():
            before = metric('request_success_total.*"abort"')
            sampling = SamplingParams(ignore_eos=True)
            with baton.Client(target) as client:
                for _ in client.generate_stream("Once", sampling=sampling):
                    break
                await expect_cancelled(before + 1)
            async with baton.AsyncClient(target) as client:
                async for _ in client.generate_stream("Once", sampling=sampling):
                    break
                await expect_cancelled(before + 2)

        asyncio.run(main())
    """
    run_script(python, chat_server, script, url=f"{chat_server.url}/metrics")


def test_keys_and_certificates(python, dummy_model, tmp_path):
    authority, stranger = (make_authority(tmp_path, name) for name in ("authority", "stranger"))
    ours = authority.issue("client")
    flags = [*authority.issue("server", "DNS:baton.test").flags()]
    flags += ["--ssl-ca-certs", authority.certfile, "--api-key", "user", "--admin-key", "admin"]
    body = """
        async def codes(api_key="user", admin_key="admin", **changes):
            tls = baton.Tls(**files | {"server_name": "baton.test"} | changes)
            client = Client(target, api_key=api_key, admin_key=admin_key, tls=tls)
            sampling = SamplingParams(max_tokens=2)
            calls = (
                lambda: collect(client.generate_stream("Hi", sampling=sampling)),
                lambda: client.generate("Hi", sampling=sampling),
                lambda: client.tokenize("Hi"),
                lambda: client.detokenize([1]),
                client.models,
            )
            results = {await code_of(each) for each in calls}, await code_of(client.status)
            await call(client.close())
            return results

        refused, unreachable = "UNAUTHENTICATED", "UNAVAILABLE"
        assert await codes() == ({"OK"}, "OK")
        assert await codes(api_key="\\ufeffuser\\r\\n", admin_key=None) == ({"OK"}, refused)
        assert await codes(api_key="wrong") == ({refused}, "OK")
        assert await codes(certfile=None, keyfile=None) == ({refused}, refused)
        assert await codes(ca_certs=stranger) == ({unreachable}, unreachable)
        assert await codes(server_name=None) == ({unreachable}, unreachable)

        for mistake, message in (
            ({"api_key": ""}, "api_key must be one line"),
            ({"admin_key": "two\\nlines"}, "admin_key must be one line"),
            ({"keyfile": None}, "certfile and keyfile go together"),
            ({"ca_certs": "/dev/null"}, "/dev/null is not a PEM file"),
        ):
            try:
                await codes(**mistake)
            except ValueError as error:
                assert message in str(error)
            else:
                raise AssertionError(mistake)
    """
    files = {
        "ca_certs": str(authority.certfile),
        "certfile": str(ours.certfile),
        "keyfile": str(ours.keyfile),
    }
    with serve(dummy_model, *DUMMY_FLAGS, *flags) as server:
        script = with_both_clients(body)
        run_script(python, server, script, files=files, stranger=str(stranger.certfile))
