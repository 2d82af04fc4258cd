"""A model folder and a request give the same reply however they were saved."""

import json
import struct
from pathlib import Path

import pytest
import tokenizers

from tests.support.cluster import write_random_model
from tests.support.commands import FREE_PORTS, error_of
from tests.support.server import serve

CHAT = "/v1/chat/completions"
FLAGS = ("--threads", 1, "--kv-cache-tokens", 256, "--deterministic")
TEMPLATE = "{{ bos_token }}{% for m in messages %}\n{{ m.role }}:\n{{ m.content }}\n{% endfor %}\n"
TOOL_TEMPLATE = "{{ bos_token }}{{ tools[0].function.name }}?"
SHARD = "model-00001-of-00001.safetensors"
REQUEST = {
    "messages": [{"role": "user", "content": "Grüße"}],
    "seed": 1,
    "logprobs": True,
    "logit_bias": {"7": 1},
    "return_token_ids": True,
}
WITH_TOOL = REQUEST | {"tools": [{"function": {"name": "time"}}], "tool_choice": "none"}
UNSET = {
    "config.json": ["head_dim", "rope_scaling", "quantization_config", "eos_token_id"],
    "generation_config.json": ["min_p", "repetition_penalty", "bad_words_ids"],
    "tokenizer_config.json": ["pad_token", "added_tokens_decoder", "additional_special_tokens"],
    "request": ["model", "n", "stop", "temperature", "max_tokens", "response_format"],
}


@pytest.fixture(scope="module")
def tokenizer():
    """It adds BOS, as the templates do."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user: Grüße"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 0)]
    )
    return tokenizer


@pytest.fixture(scope="module")
def files(tmp_path_factory, tokenizer):
    """By name, as transformers 5 lays them out: an object for JSON, or else text or bytes."""
    folder = write_random_model(tmp_path_factory.mktemp("source"), seed=0, num_layers=1)
    weights = (folder / "model.safetensors").read_bytes()
    names = json.loads(weights[8 : 8 + struct.unpack_from("<Q", weights)[0]])
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]
    config["dtype"] = config.pop("torch_dtype")
    return {
        SHARD: weights,
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(names, SHARD)},
        "config.json": config | {"rope_parameters": {"rope_type": "default", "rope_theta": 300}},
        "generation_config.json": {"temperature": 2, "top_k": 0, "top_p": 1, "max_new_tokens": 4},
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"},
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": TOOL_TEMPLATE,
    }


def plainly(_name, value):
    if isinstance(value, dict):
        value = json.dumps(value)
    return value.encode() if isinstance(value, str) else value


def as_on_windows(name, value):
    """Also with null for what is absent, and 1.0 for 1, as other tools write."""
    if isinstance(value, dict):
        floats = json.loads(json.dumps(value), parse_int=float)
        value = json.dumps(dict.fromkeys(UNSET.get(name, [])) | floats, indent="\t") + "\n"
    return value.replace("\n", "\r\n").encode("utf-8-sig") if isinstance(value, str) else value


def write_cache(root, files, save=plainly):
    """As the Hub's cache has them: links to blobs."""
    folder = root / "Zoë's modèles, v2/snapshots/main"
    (root / "blobs").mkdir()
    for number, (name, value) in enumerate(files.items()):
        blob, link = root / f"blobs/{number}", folder / name
        blob.write_bytes(save(name, value))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob.relative_to(link.parent, walk_up=True))
    return folder


def replies(folder: Path, save=plainly):
    with serve(folder, *FLAGS) as server:
        bodies = [save("request", request) for request in (REQUEST, WITH_TOOL)]
        answers = [server.http.post(CHAT, content=body).raise_for_status() for body in bodies]
    return [(answer.json()["prompt_token_ids"], answer.json()["choices"]) for answer in answers]


@pytest.fixture(scope="module")
def clean(files, tmp_path_factory):
    return replies(write_cache(tmp_path_factory.mktemp("clean"), files))


def test_the_clean_files_take_effect(clean, tokenizer):
    assert [prompt for prompt, _ in clean] == [
        tokenizer.encode(text).ids for text in ("user:\nGrüße\n", "time?")
    ]
    assert [len(choice["token_ids"]) for _, (choice,) in clean] == [4, 4]


def test_files_and_requests_from_windows(files, clean, tmp_path):
    assert replies(write_cache(tmp_path, files, as_on_windows), as_on_windows) == clean


def test_the_layout_of_older_transformers(files, clean, tmp_path):
    old = json.loads(json.dumps({k: v for k, v in files.items() if k.endswith(".json")}))
    config, model = old["config.json"], old["tokenizer.json"]["model"]
    config["torch_dtype"] = config.pop("dtype")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    model["merges"] = [" ".join(pair) for pair in model["merges"]]
    old["generation_config.json"]["top_k"] = -1
    old["special_tokens_map.json"] = {"eos_token": {"content": "</s>"}}
    old["tokenizer_config.json"] = {
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "chat_template": [
            {"name": "default", "template": TEMPLATE},
            {"name": "tool_use", "template": TOOL_TEMPLATE},
        ],
    }
    assert replies(write_cache(tmp_path, old | {SHARD: files[SHARD]})) == clean


def test_a_template_that_is_only_in_chat_template_json(files, clean, tmp_path):
    moved = {name: value for name, value in files.items() if not name.endswith(".jinja")}
    moved["chat_template.json"] = {"chat_template": TEMPLATE}
    moved["tokenizer_config.json"] = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    assert replies(write_cache(tmp_path, moved))[0] == clean[0]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("config.json", "{}".encode("utf-16"), "UTF-16"),
        ("tokenizer_config.json", "{}".encode("utf-16-le"), "UTF-16"),
        ("chat_template.jinja", TEMPLATE.encode("utf-16-le"), "UTF-16"),
        ("additional_chat_templates/tool_use.jinja", "é".encode("latin-1"), "not UTF-8"),
        ("generation_config.json", b'{"top_k": 1,\n}', "line 2, column 1"),
        ("model.safetensors.index.json", b"<!DOCTYPE html>", "is not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(files, tmp_path, name, contents, cause):
    error = error_of("worker", write_cache(tmp_path, files | {name: contents}), *FLAGS, *FREE_PORTS)
    assert name in error
    assert cause in error
