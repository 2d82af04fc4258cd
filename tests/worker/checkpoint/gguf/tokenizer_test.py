"""A GGUF file's own vocabulary, end tokens, defaults and chat template reach the router."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from tests.support.commands import error_of, output_of, run
from tests.support.gguf_models import (
    Tensor,
    Type,
    metadata_of,
    random_matrix,
    vocabulary_of,
    write_gguf,
)
from tests.support.server import CHAT_MODEL, Server, find_model, serve

TEXT = "<|im_start|>user\nIt's  1234.5 ½\r\n\n\t Привет, 你好 😀   x<|im_end|> "


def tokenize(path: Path, text: str, *flags: str) -> list[int]:
    return json.loads(output_of("tokenize", path, "--json", *flags, stdin=text))["tokens"]


@pytest.mark.parametrize(
    ("name", "end", "end_id"), [("gpt-2", "<|endoftext|>", 50256), ("llama-spm", "</s>", 2)]
)
def test_llama_cpp_vocabulary_tests(data_dir, name, end, end_id):
    path = data_dir / "vocab" / f"{name}.gguf"
    # The texts between special tokens are encoded apart, so one run does for all of them.
    texts = Path(f"{path}.inp").read_bytes().decode().replace("\n__ggml_vocab_test__\n", end)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(lines) == texts.count(end) == 46
    expected = [int(id) for line in lines for id in [*line.split(), end_id]]
    assert tokenize(path, texts, "--no-special") == expected


def sentence_piece(scores: dict[str, float], **fields) -> dict:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * 259 + [float(score) for score in scores.values()],
        "tokenizer.ggml.token_type": [int(t) for t in types + [TokenType.NORMAL] * len(scores)],
    } | {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def byte_level(pre: str, merges: list[str], more: list[str], **fields) -> dict:
    pieces = [piece for merge in merges for piece in (*merge.split(), merge.replace(" ", ""))]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": ["<s>", *dict.fromkeys([*pieces, *more])],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 0,
    } | {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def pieces_of(metadata: dict, text: str, tmp_path: Path) -> str:
    ids = tokenize(write_gguf(tmp_path / "vocabulary.gguf", metadata, {}), text)
    return " ".join(metadata["tokenizer.ggml.tokens"][id] for id in ids)


SCORES = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -2, "ab": -2, "ca": -1, "▁a": -float("inf")}


@pytest.mark.parametrize(
    ("fields", "text", "pieces"),
    [
        ({}, "abc", "<s> ▁ ab c"),  # Among equal scores, the leftmost pair is merged.
        ({}, "abca", "<s> ▁ ab ca"),
        ({}, "bca", "<s> ▁ b ca"),
        ({}, " a</s>aé", "<s> ▁ ▁a </s> ▁a <0xC3> <0xA9>"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a", "a </s>"),
        ({"metaspace.prepend_scheme": "first"}, "a</s>a", "<s> ▁a </s> a"),
    ],
)
def test_sentence_piece_merges_by_score(tmp_path, fields, text, pieces):
    assert pieces_of(sentence_piece(SCORES, **fields), text, tmp_path) == pieces


# Each pair of neighbours in the text has a merge, so the pieces show where words were cut.
MERGES = ["1 2", "3 4", "12 34", "12 3", "Ġ 5", "a B", "aB '", "B '", "' s", "B' s", "aB' s", "Ġ a"]


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "1234 aB 's Ġ5 x y"),
        ("smollm", "1 2 3 4 aB 's Ġ 5 x y"),
        ("qwen2", "1 2 3 4 aB 's Ġ 5 x y"),
        ("qwen35", "1 2 3 4 aB 's Ġ 5 x y"),
        ("dbrx", "123 4 aB 's Ġ 5 x y"),
        ("glm4", "123 4 aB 's Ġ 5 xy"),
        ("llama-bpe", "<s> 123 4 aB 's Ġ 5 xy"),
        ("tekken", "<s> 1 2 3 4 a B 's Ġ 5 xy"),
        ("pixtral", "<s> 1 2 3 4 a B 's Ġ 5 xy"),
        ("gpt-4o", "123 4 a B's Ġ 5 x y"),
        ("deepseek-v3", "123 4 aB 's Ġ 5 x y"),
        ("deepseek-coder", "1 2 3 4 aB ' s Ġ 5 x y"),
        ("deepseek-llm", "1234 aB ' s Ġ 5 x y"),
        ("falcon", "123 4 aB ' s Ġ5 x y"),
        (None, "123 4 aB ' s Ġ 5 x y"),
    ],
)
def test_pre_tokenizers_cut_words_their_own_way(tmp_path, pre, pieces):
    metadata = byte_level(pre, MERGES, ["x", "y", "xy"])
    assert pieces_of(metadata, "1234aB's 5xy", tmp_path) == pieces


def test_a_plain_piece_that_is_named_as_padding_stays_text(tmp_path):
    metadata = byte_level("gpt-2", ["a b"], [], padding_token_id=1)
    assert pieces_of(metadata, "ab<s>", tmp_path) == "ab <s>"


def test_padding_beyond_the_vocabulary_is_only_a_warning(tmp_path):
    metadata = byte_level("gpt-2", ["a b"], [], padding_token_id=4)
    result = run("tokenize", write_gguf(tmp_path / "v.gguf", metadata, {}), "--json", stdin="ab")
    assert json.loads(result.stdout)["tokens"] == [3]
    assert "padding_token_id is 4, but there are 4 tokens; it is ignored" in result.stderr


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (byte_level("new", ["a b"], []), 'tokenizer.ggml.pre "new" is not supported'),
        (byte_level("gpt-2", ["a b"], [], model="t5"), 'tokenizer.ggml.model "t5" is not'),
        (byte_level("gpt-2", ["a b"], [], tokens=["a", "b"]), 'merges has "a b", which is not'),
        (byte_level("gpt-2", ["a b"], ["<s>"]), 'tokenizer.ggml.tokens has "<s>" twice'),
        (byte_level("gpt-2", ["a b"], [b"\xff"]), "tokens holds text that is not UTF-8"),
        (byte_level("gpt-2", ["a b"], [], eos_token_id=4), "eos_token_id is 4, but there are 4"),
        (byte_level("gpt-2", ["a b"], [], token_type=[1]), "token_type has 1 entries for 4 tokens"),
        (byte_level("llama-bpe", ["a b"], [], bos_token_id=None), "bos_token_id is missing"),
        (sentence_piece(SCORES) | {"tokenizer.ggml.scores": None}, "scores must hold a number"),
        (sentence_piece(SCORES, remove_extra_whitespaces=True), "whitespaces true is not"),
        ({"general.architecture": "llama"}, "has no vocabulary"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_named(tmp_path, metadata, message):
    assert message in error_of("tokenize", write_gguf(tmp_path / "v.gguf", metadata, {}), stdin="a")


def serve_with(vocabulary: dict, tmp_path: Path, *flags: str) -> AbstractContextManager[Server]:
    """A random model of one layer."""
    rng, width = np.random.default_rng(0), 64
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 256}
    others = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    vocab_size = len(vocabulary["tokenizer.ggml.tokens"])
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    rows = {"token_embd": vocab_size} | {f"blk.0.{name}": width for name in matrices}
    tensors = {f"{n}.weight": random_matrix(Type.Q8_0, rows[n], width, 0.1, rng) for n in rows}
    for norm in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        tensors[f"{norm}.weight"] = Tensor.of(np.ones(width, np.float32))
    metadata = metadata_of(sizes | heads | others | {"vocab_size": vocab_size}) | vocabulary
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    return serve(path, "--threads", 1, "--kv-cache-tokens", 512, *flags)


def test_a_real_tokenizer_and_template_serve_as_they_do_from_their_own_files(tmp_path):
    folder = find_model(CHAT_MODEL)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary = vocabulary_of(folder, "smollm") | {"general.sampling.top_k": 1}
    with serve_with(vocabulary, tmp_path) as server:

        def post(route: str, **request) -> dict:
            reply = server.http.post(route, json={"model": server.model, **request})
            return reply.raise_for_status().json()

        ids = post("/tokenize", prompt=TEXT)["tokens"]
        assert ids == reference.encode(TEXT).ids
        assert post("/detokenize", tokens=ids)["prompt"] == TEXT

        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        chat = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        expected = reference.encode(f"{chat}<|im_start|>assistant\n").ids
        assert post("/tokenize", messages=messages)["tokens"] == expected

        def complete(**request) -> dict:
            return post("/v1/completions", prompt="Hi", max_tokens=4, **request)["choices"][0]

        # The file names only the first as its end token.
        for token, reason in [("<|im_end|>", "stop"), ("<|endoftext|>", "stop"), ("a", "length")]:
            bias = {reference.token_to_id(token): 100}
            assert complete(logit_bias=bias)["finish_reason"] == reason
        assert complete(seed=1) == complete(seed=2) != complete(seed=2, top_k=-1)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_starts_with_one_bos_if_texts_do(tmp_path, adds_bos):
    template = "{% if writes_bos %}{{ bos_token }}{% endif %}{{ messages[0].content }}</s>"
    vocabulary = sentence_piece(SCORES, add_bos_token=adds_bos, add_space_prefix=False)
    vocabulary["tokenizer.chat_template"] = template
    with serve_with(vocabulary, tmp_path, "--escape-special-tokens") as server:

        def pieces(content: str, writes_bos: bool = False) -> str:
            request = {
                "model": server.model,
                "messages": [{"role": "user", "content": content}],
                "chat_template_kwargs": {"writes_bos": writes_bos},
            }
            ids = server.http.post("/tokenize", json=request).json()["tokens"]
            reply = server.http.post("/v1/chat/completions", json=request | {"max_tokens": 1})
            assert reply.json()["usage"]["prompt_tokens"] == len(ids)
            return " ".join(vocabulary["tokenizer.ggml.tokens"][id] for id in ids)

        bos = "<s> " if adds_bos else ""
        assert pieces("a") == f"{bos}a </s>"
        assert pieces("a", writes_bos=True) == "<s> a </s>"
        assert pieces("<s>") == f"{bos}<0x3C> <0x73> <0x3E> </s>"


def test_sentence_piece_text_comes_back_as_it_went_in(tmp_path):
    with serve_with(sentence_piece(SCORES), tmp_path) as server:
        request = {"prompt": " abc é\n", "add_special_tokens": False}
        ids = server.http.post("/tokenize", json=request).json()["tokens"]
        reply = server.http.post("/detokenize", json={"tokens": ids}).json()
    assert reply["prompt"] == request["prompt"]
