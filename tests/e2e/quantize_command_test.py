"""What `baton quantize` does with its files, and what it refuses."""

import json
import math
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.commands import error_of, output_of, run
from tests.support.dequantizers import read_tensors
from tests.support.quantize import DEVICE_FLAGS, SAMPLE_TOKENS, perplexity, quantize, write_text
from tests.support.server import baton_binary, wait_until
from tests.support.tiny_models import write_tiny_model

SIDE_FILES = ("chat_template.jinja", "LICENSE", "additional_chat_templates/tools.jinja")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its down projections have 192 inputs."""
    folder = write_tiny_model("llama-biases-sharded", tmp_path_factory.mktemp("model"))
    (folder / "additional_chat_templates").mkdir()
    for name in (*SIDE_FILES, "README.md", "pytorch_model.bin"):
        (folder / name).write_text(f"{{# {name} #}}")
    return folder


def contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def refusal(model: Path, out: Path, method: str, *flags) -> str:
    """Nothing changes in the folder around `out`."""
    before = (sorted(out.parent.iterdir()), contents(out.parent))
    message = error_of("quantize", model, out, "--method", method, *DEVICE_FLAGS, *flags)
    assert (sorted(out.parent.iterdir()), contents(out.parent)) == before
    return message


def test_the_folder_has_all_but_the_old_weights(model, tmp_path):
    out = tmp_path / "a new" / "földer"
    result = run("quantize", model, f"{out}/", "--method", "rtn", *DEVICE_FLAGS)
    assert result.returncode == 0, result.stderr
    assert "Groups shrink to 64, since model.layers.0.mlp.down_proj has 192" in result.stderr
    assert "Layer 1 of 2 is done; about" in result.stderr
    header, first, _, last = result.stdout.splitlines()
    assert header.split() == ["Layer", "Before", "After", "Bits", "Weight", "error"]
    assert first.split()[-2] == f"{4 + 20 / 64:.2f}"
    assert last.startswith(f"Wrote {out}/ with rtn in groups of 64")

    old, new = contents(model), contents(out)
    config = json.loads(new.pop("config.json"))
    assert config.pop("quantization_config")["group_size"] == 64
    assert config == json.loads(old["config.json"])
    del new["model.safetensors"]
    assert new == {name: old[name] for name in (*SIDE_FILES, "generation_config.json")}
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_shards_hold_the_same_tensors(model, tmp_path):
    text = write_text(tmp_path / "text", 2)
    quantize(model, tmp_path / "one", "nvfp4")
    quantize(model, tmp_path / "many", "nvfp4", "--max-shard-size", 140e-6)
    shards = sorted((tmp_path / "many").glob("*.safetensors"))
    assert len(shards) > 3
    assert shards[-1].name == f"model-{len(shards):05}-of-{len(shards):05}.safetensors"
    index = json.loads((tmp_path / "many/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == read_tensors(tmp_path / "one").keys()
    for shard in shards:
        data = shard.read_bytes()
        size = int.from_bytes(data[:8], "little")
        assert len(data) - 8 - size <= 140_000
        entries = [entry for entry in json.loads(data[8 : 8 + size]).values() if "dtype" in entry]
        assert all((size + entry["data_offsets"][0]) % 4 == 0 for entry in entries)
    assert perplexity(tmp_path / "many", text) == perplexity(tmp_path / "one", text)


def test_only_a_model_is_replaced_and_only_when_asked(model, tmp_path):
    out = tmp_path / "out"
    out.write_text("notes")
    assert "is not a folder" in refusal(model, out, "fp8", "--overwrite")
    out.unlink()
    out.mkdir()
    (out / "config.json").write_text("{}")
    assert "pass --overwrite" in refusal(model, out, "fp8")
    assert "holds no model" in refusal(model, out, "fp8", "--overwrite")
    shutil.rmtree(out)

    quantize(model, out, "fp8", "--max-shard-size", 140e-6)
    assert "pass --overwrite" in refusal(model, out, "rtn")
    quantize(model, out, "rtn", "--overwrite")
    quantize(model, tmp_path / "fresh", "rtn")
    assert contents(out) == contents(tmp_path / "fresh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "out"]

    inside = shutil.copytree(model, out / "plain")
    (tmp_path / "link").symlink_to(inside)
    for place in (inside, out, tmp_path / "link"):
        assert "holds the model that is to be" in refusal(inside, place, "rtn", "--overwrite")


def test_a_failed_write_leaves_the_old_model(model, tmp_path):
    quantize(model, tmp_path / "out", "fp8")
    before = contents(tmp_path)
    command = [baton_binary(), "quantize", model, tmp_path / "out", "--method", "rtn"]
    result = subprocess.run(
        [*command, "--overwrite", "--device", "cpu"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot write" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_model(stop, model, tmp_path):
    text = write_text(tmp_path / "text", 2000)
    out, partial = tmp_path / "out", tmp_path / "out.baton-partial"
    command = [baton_binary(), "quantize", model, out, "--method", "awq", "--text", text]
    with subprocess.Popen(
        [*command, "--num-samples", "500", "--device", "cpu", "--threads", "1"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        wait_until((partial / "LICENSE").exists, "the first files")
        assert "another process is writing" in error_of("quantize", model, out, "--method", "rtn")
        process.send_signal(stop)
        log = process.communicate()[1]
    assert not out.exists()
    if stop == signal.SIGKILL:
        assert not (partial / "config.json").exists()
        quantize(model, out, "rtn")
    else:
        assert (process.returncode, "interrupted" in log) == (1, True)
    assert not partial.exists()


def test_the_text_may_be_json_lines_however_it_was_saved(model, tmp_path):
    texts = [f'Größe {i}, in "quotes".\nAnd a second line.' * 3 for i in range(4)]
    records = [json.dumps({"id": 1, "text": text}) for text in texts]
    files = {
        "plain.txt": "\n\n".join(texts),
        "records.jsonl": "\n".join(records) + "\n",
        "windows.txt": "\ufeff" + "\r\n\r\n".join(records) + "\r\n",
        "strings.ndjson": "\n".join(json.dumps(text, ensure_ascii=False) for text in texts),
        "other.txt": "\n\n".join(texts).upper(),
    }
    weights = []
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
        flags = ("--text", tmp_path / name, "--ctx-size", SAMPLE_TOKENS, "--overwrite")
        quantize(model, tmp_path / "out", "awq", *flags)
        weights.append((tmp_path / "out/model.safetensors").read_bytes())
    assert [each == weights[0] for each in weights] == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"text": "One"}\n{"prompt": "Two"}', 'line 2 of {path} has no string called "text"'),
        (b'{"text": "One"}\n{"text": "Tw', "line 2 of {path}"),
        (b"Too short.", "has 10 tokens, and one chunk takes 16"),
        (b"", "has 0 tokens"),
        ("A text from Notepad".encode("utf-16"), "is UTF-16"),
        ("A text without a mark".encode("utf-16-le"), "is UTF-16"),
    ],
)
def test_a_bad_text_is_refused(text, message, model, tmp_path):
    path = tmp_path / "text"
    path.write_bytes(text)
    assert message.format(path=path) in refusal(model, tmp_path / "out", "awq", "--text", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("awq",), "needs --text"),
        (("gptq",), "awq-nvfp4"),
        (("rtn", "--group-size", 128), "down_proj has 192 inputs, and --group-size 128 needs"),
        (("rtn", "--group-size", 48), "multiple of 32"),
        (("nvfp4", "--group-size", 32), "--group-size does not apply"),
        (("fp8", "--damping", 1), "--damping does not apply"),
        (("mxfp4", "--scale-rule", "mse"), "--scale-rule does not apply"),
    ],
)
def test_bad_flags_are_refused(arguments, message, model, tmp_path):
    assert message in refusal(model, tmp_path / "out", *arguments)


def test_bad_models_are_refused(model, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    output_of("quantize", model, other, "--method", "fp8", *DEVICE_FLAGS)
    assert "already quantized, by compressed-tensors" in refusal(other, out, "rtn")

    shutil.copy(model / "config.json", other)
    tensors = {name: tensor.clone() for name, tensor in read_tensors(model).items()}
    name = "model.layers.1.mlp.up_proj.weight"

    def refusal_with(changes: dict[str, torch.Tensor], *arguments) -> str:
        save_file(tensors | changes, other / "model.safetensors")
        return refusal(other, out, *arguments)

    assert f"{name} holds NaN" in refusal_with({name: tensors[name] * math.inf}, "rtn")
    assert f"{name} has shape" in refusal_with({name: tensors[name][1:].clone()}, "rtn")
    table = {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"] * math.nan}
    text = write_text(tmp_path / "text", 4)
    assert "are not finite" in refusal_with(table, "awq", "--text", text)
    assert "are not finite" in refusal_with(table, "e8p", "--text", text)

    experts = write_tiny_model("mixtral", tmp_path / "experts")
    assert "does not support MixtralForCausalLM" in refusal(experts, out, "e8p", "--text", text)
