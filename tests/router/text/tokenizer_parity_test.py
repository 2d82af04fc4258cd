"""Baton's tokenizer gives the ids and the text that `tokenizers` gives for the same files."""

import functools
import json
import random
import struct
import subprocess
import unicodedata
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.server import baton_binary, find_model

REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]

FRAGMENTS = [
    *["the", " the", "The", " quick", "Hello", " world", "tokenizer", "CamelCase", "a", "aaa", "x"],
    *["'s", "'T", "'re", "'LL", "'ſ", "’s", "1", "42", "2024", "3.14159", "½", "²", "٣", "Ⅷ"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x1c", "\x00"],
    *["\x85", "\xa0", "\u180e", "\u2028", "\u3000", "\u200b", "\u200d", "\ufeff", "\ufffd"],
    *[
        ".",
        ",",
        "...",
        "!?",
        "-",
        "--",
        "_",
        "/",
        "\\",
        "$",
        "|",
        "~",
        '{"a": [1]}',
        "。",
        "▁",
        "Ġ",
    ],
    *["é", "e\u0301", "\u0323\u0307", "\u0301", "ß", "İ", "ΟΔΟΣ", "ﬁ", "Å", "Ａ", "ǅ", "Привет"],
    *[
        "你好",
        "世界",
        "こんにちは",
        "ー",
        "한국어",
        "\u1112\u1161",
        "\u11ab",
        "\u11a7",
        "مرحبا",
        "नमस्ते",
    ],
    *["😀", "👩\u200d👩\u200d👧", "🇯🇵", "❤\ufe0f", "<0x41>", "<|im_", "<", ">"],
]
CODE_POINT_RANGES = [
    (0, 0x80),
    (0x80, 0x800),
    (0x800, 0xD800),
    (0xE000, 0x20000),
    (0xE000, 0x110000),
]

# Every combination of flags, and tokens that overlap, hold white space or are already pieces.
ADDED_TOKENS = [
    AddedToken(
        f"[T{flags}]",
        lstrip=bool(flags & 1),
        rstrip=bool(flags & 2),
        single_word=bool(flags & 4),
        normalized=bool(flags & 8),
        special=flags in (1, 2, 7),
    )
    for flags in range(16)
] + [
    AddedToken("[T1]]", normalized=False),
    AddedToken("1][T", normalized=False),
    AddedToken("\t\t", normalized=False),
    AddedToken("quick", single_word=True),
    AddedToken("Café 你", normalized=True),
]


def words_regex(digits: str) -> Regex:
    return Regex(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def random_strings(count: int, extra_fragments: list[str], seed: int = 0) -> list[str]:
    rng = random.Random(seed)

    def fragment() -> str:
        kind = rng.random()
        if kind < 0.1 and extra_fragments:
            return rng.choice(extra_fragments)
        if kind < 0.3:
            return chr(rng.randrange(*rng.choice(CODE_POINT_RANGES)))
        return rng.choice(FRAGMENTS)

    return ["".join(fragment() for _ in range(rng.randrange(20))) for _ in range(count)]


def run_tool(folder: Path, requests: list) -> tuple[dict, list[dict]]:
    """The tokenizer's description, and a reply for each text to encode or list of ids to decode."""
    output = subprocess.run(
        [baton_binary().parents[1] / "test-bin/tokenizer_tool", folder],
        input="".join(json.dumps(request) + "\n" for request in requests).encode(),
        stdout=subprocess.PIPE,
        check=True,
        timeout=60,
    ).stdout
    description, *replies = map(json.loads, output.splitlines())
    return description, replies


def assert_parity(reference: Tokenizer, folder: Path, texts: list[str]) -> None:
    description, replies = run_tool(folder, texts)
    assert description["vocab_size"] == reference.get_vocab_size()
    for text, reply in zip(texts, replies, strict=True):
        ids = reference.encode(text).ids
        assert reply["ids"] == ids, ascii(text[:200])
        assert reply["text"] == reference.decode(ids, skip_special_tokens=False)
        assert reply["text_without_special"] == reference.decode(ids, skip_special_tokens=True)


def assert_random_parity(reference: Tokenizer, folder: Path, count: int) -> None:
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    assert_parity(reference, folder, random_strings(count, added))


def save(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Writes tokenizer.json, and returns what `tokenizers` reads back from it."""
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@functools.cache
def trained(byte_level: bool, across_words: bool) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """A small vocabulary and its merges. Merges across words expose any misplaced split."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=not across_words)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(split=not across_words)
        byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"special_tokens": ["<unk>", "<s>", "</s>", *byte_pieces], "limit_alphabet": 200}
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options)
    # Text that spelled a byte piece would teach the merges to make it.
    corpus = [text.replace("<0x", "") for text in random_strings(3000, [], seed=1)]
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def add_bos(tokenizer: Tokenizer, bos: str) -> processors.PostProcessor:
    return processors.TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])


def sentencepiece(vocab, merges, **options) -> Tokenizer:
    defaults = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(vocab, merges, **defaults | options))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = add_bos(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def llama2_legacy(vocab_and_merges=None) -> Tokenizer:
    tokenizer = sentencepiece(*vocab_and_merges or trained(byte_level=False, across_words=False))
    tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    return tokenizer


def metaspace(scheme="first", split=False, **options) -> Tokenizer:
    tokenizer = sentencepiece(*trained(byte_level=False, across_words=True), **options)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    return tokenizer


def byte_level(*steps, normalizer=None, **options) -> Tokenizer:
    vocab, merges = trained(byte_level=True, across_words=True)
    if options.get("ignore_merges"):
        merges = merges[: len(merges) // 2]  # Leaves pieces that only a whole word can reach.
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    if not any(isinstance(step, pre.ByteLevel) for step in steps):
        steps += (pre.ByteLevel(add_prefix_space=False, use_regex=False),)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(list(steps))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def llama3() -> Tokenizer:
    tokenizer = byte_level(pre.Split(words_regex(r"\p{N}{1,3}"), "isolated"), ignore_merges=True)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), add_bos(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer


def qwen2() -> Tokenizer:
    tokenizer = byte_level(pre.Split(words_regex(r"\p{N}"), "isolated"), normalizer=norm.NFC())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def changed(tokenizer: Tokenizer, **stages) -> Tokenizer:
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return tokenizer


STYLES = {"llama2_legacy": llama2_legacy, "metaspace": metaspace, "llama3": llama3, "qwen2": qwen2}
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
REGEXES = [
    r"\w+|\W",
    r"[\w-]+\d",
    r"^\s*|x*$",
    r"a*",
    r"\p{Han}+|[\u3040-\u30ff]|\x{1F600}",
    r"[\p{L}&&[^\p{Lu}]]+",
    r" ?[^(\s|[.,!?…。])]+",
    r"[||~~!--]",
    r"[--/]\d|[\--9]+",
    # In the styles of DeepSeek and of Mistral's Tekken.
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+| ?[\p{P}\p{S}]+[\r\n]*|[一-龥぀-ゟ]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
]
VARIANTS = {
    **{
        f"split_{behavior}_{invert}": functools.partial(
            byte_level, pre.Split(Regex(r"[\s.]|a+"), behavior, invert)
        )
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    **{
        f"regex_{index}": functools.partial(byte_level, pre.Split(Regex(regex), "merged_with_next"))
        for index, regex in enumerate(REGEXES)
    },
    "split_literal": lambda: byte_level(pre.Split(".", "merged_with_previous")),
    "prefix_space": lambda: byte_level(pre.Digits(), pre.ByteLevel(add_prefix_space=True)),
    "split_after_bytes": lambda: byte_level(
        pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits()
    ),
    "whitespace": lambda: byte_level(pre.Whitespace()),
    "nfd_lowercase": lambda: byte_level(normalizer=norm.Sequence([norm.NFD(), norm.Lowercase()])),
    "nfkc_strip": lambda: byte_level(normalizer=norm.Sequence([norm.NFKC(), norm.Strip()])),
    "replace_regex": lambda: byte_level(normalizer=norm.Replace(Regex(r"\s{2,}"), " ")),
    "never": lambda: changed(
        metaspace("never"), decoder=decoders.Metaspace(prepend_scheme="never")
    ),
    "always_split": lambda: changed(metaspace("always", True), decoder=decoders.Metaspace()),
    "first_after_strip": lambda: changed(metaspace(), normalizer=norm.Strip(right=False)),
    "first_after_split": lambda: changed(
        metaspace(),
        pre_tokenizer=pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
    ),
    "fused_unk": lambda: metaspace(byte_fallback=False),
    "unk_no_decoder": lambda: changed(metaspace(byte_fallback=False, fuse_unk=False), decoder=None),
    "bos_and_eos": lambda: changed(
        metaspace(),
        post_processor=processors.TemplateProcessing(
            "<s> $A </s>", None, [("<s>", 1), ("</s>", 2)]
        ),
    ),
}


@pytest.mark.parametrize("repo_id", REAL_MODELS)
def test_real_models(repo_id):
    folder = find_model(repo_id)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_random_parity(reference, folder, 10_000)

    # Ids in any order: broken characters, and rows that the tokenizer does not know.
    rng = random.Random(0)
    limits = [300, 300, reference.get_vocab_size() + 5000]
    sequences = [[rng.randrange(rng.choice(limits)) for _ in range(12)] for _ in range(3000)]
    for ids, reply in zip(sequences, run_tool(folder, sequences)[1], strict=True):
        assert reply["text"] == reference.decode(ids, skip_special_tokens=False), ids


@pytest.mark.parametrize("name", [*STYLES, *VARIANTS])
def test_built_tokenizers(name, tmp_path):
    tokenizer = (STYLES | VARIANTS)[name]()
    tokenizer.add_tokens(ADDED_TOKENS)
    assert_random_parity(save(tokenizer, tmp_path), tmp_path, 10_000 if name in STYLES else 500)


@pytest.mark.parametrize("style", [llama2_legacy, qwen2])
def test_huge_words_take_near_linear_time(style, tmp_path):
    texts = ["a" * 130_000, " " * 130_000 + "x", "\u0301\u0323" * 30_000, "[T3] " * 20_000]
    tokenizer = style()
    tokenizer.add_tokens(ADDED_TOKENS)
    assert_parity(save(tokenizer, tmp_path), tmp_path, texts)
    # Quadratic work on a megabyte would pass the tool's time limit many times over.
    words = ["the" * 350_000, "\n " * 500_000 + "x"]
    assert [reply["text_without_special"] for reply in run_tool(tmp_path, words)[1]] == words


def swept_characters() -> list[str]:
    """The planes where Unicode grows, without the big blocks that have no special cases."""
    ranges = [(0, 0x3500), (0xA400, 0xAD00), (0xF900, 0x13500), (0x16000, 0x17000)]
    ranges += [(0x1AF00, 0x1FC00), (0x2F800, 0x2FA20)]
    return [chr(code_point) for bounds in ranges for code_point in range(*bounds)]


def in_lines(items: list[str]) -> list[str]:
    return ["".join(items[start : start + 32]) for start in range(0, len(items), 32)]


def test_each_character_is_normalized_alike(tmp_path):
    """The libraries on the two sides follow different versions of Unicode."""
    tokenizer = byte_level(normalizer=norm.Sequence([norm.NFKC(), norm.Lowercase()]))
    # The marks around a character move if it has a combining class.
    samples = [f"\u0345{c}\u0334 {unicodedata.normalize('NFD', c)} " for c in swept_characters()]
    texts = in_lines(samples)
    save(tokenizer, tmp_path)
    for text, reply in zip(texts, run_tool(tmp_path, texts)[1], strict=True):
        assert ascii(reply["text"]) == ascii(tokenizer.normalizer.normalize_str(text))


@pytest.mark.parametrize(
    "step",
    [
        pre.Punctuation("removed"),
        pre.WhitespaceSplit(),
        pre.Split(Regex(r"\w"), "removed"),
        pre.Split(Regex(r"\p{L}|\p{N}"), "removed"),
    ],
)
def test_each_character_is_classified_alike(step, tmp_path):
    assert_parity(save(byte_level(step), tmp_path), tmp_path, in_lines(swept_characters()))


def test_both_layouts_of_merges_give_the_same_ids(tmp_path):
    reference = save(qwen2(), tmp_path)
    file = json.loads(reference.to_str())
    assert isinstance(file["model"]["merges"][0], list)
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    text = json.dumps(file, indent=1, ensure_ascii=False)
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_random_parity(reference, tmp_path, 500)


def read_gguf_array(data: bytes, key: str) -> list:
    """An array of strings or floats from a GGUF file's metadata."""
    offset = data.index(key.encode()) + len(key)
    _, element_type, count = struct.unpack_from("<IIQ", data, offset)
    offset += 16
    if element_type == 6:
        return list(struct.unpack_from(f"<{count}f", data, offset))
    strings = []
    for _ in range(count):
        (size,) = struct.unpack_from("<Q", data, offset)
        strings.append(data[offset + 8 : offset + 8 + size].decode())
        offset += 8 + size
    return strings


def test_the_llama2_vocabulary(data_dir, tmp_path):
    data = (data_dir / "vocab/llama-spm.gguf").read_bytes()
    vocab = {piece: i for i, piece in enumerate(read_gguf_array(data, "tokenizer.ggml.tokens"))}
    scores = read_gguf_array(data, "tokenizer.ggml.scores")
    halves = [(piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    merges.sort(key=lambda pair: -scores[vocab[pair[0] + pair[1]]])
    assert_random_parity(save(llama2_legacy((vocab, merges)), tmp_path), tmp_path, 10_000)

    inputs = (data_dir / "vocab/llama-spm.gguf.inp").read_bytes().decode()
    texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
    lines = (data_dir / "vocab/llama-spm.gguf.out").read_text().splitlines()
    expected = [[1, *map(int, line.split())] for line in lines]
    assert [reply["ids"] for reply in run_tool(tmp_path, texts)[1]] == expected


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
COMPANION_FILES = {
    "switches_are_ignored": (
        GENERIC | {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"},
        None,
    ),
    "new_named_tokens": (
        GENERIC
        | {
            "pad_token": "[pad]",
            "image_token": "[image]",
            "unk_token": None,
            "eos_token": {"__type": "AddedToken", "content": "[end]", "normalized": False},
            "additional_special_tokens": ["[extra]", "<s>"],
        },
        None,
    ),
    "map_overrides_config": (
        GENERIC | {"bos_token": "<s>", "eos_token": "</s>"},
        {"eos_token": {"content": "[end]", "lstrip": True}, "additional_special_tokens": ["[pad]"]},
    ),
    "decoder_overrides_map": (
        GENERIC
        | {
            "eos_token": "[end]",
            "added_tokens_decoder": {
                "3001": {"content": "[extra]", "special": False},
                "3000": {"content": "[end]", "special": True, "lstrip": True},
                "2": {"content": "</s>", "special": True, "rstrip": True},
            },
        },
        {"eos_token": "</s>", "pad_token": "[pad]"},
    ),
    "class_defaults": ({"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"}, None),
}


@pytest.mark.parametrize("name", COMPANION_FILES)
def test_companion_files_count_as_in_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    config, special_tokens_map = COMPANION_FILES[name]
    save(metaspace(), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if special_tokens_map:
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    reference = AutoTokenizer.from_pretrained(tmp_path)

    description, _ = run_tool(tmp_path, [])
    assert description["named_special_tokens"] == reference.special_tokens_map
    assert description["eos_token_id"] == reference.eos_token_id
    spellings = ["<s>", "</s>", "[pad]", "[image]", "[end]", "[extra]"]
    assert_parity(reference.backend_tokenizer, tmp_path, random_strings(500, spellings))


@pytest.mark.parametrize(("style", "legacy"), [(llama2_legacy, True), (metaspace, False)])
def test_a_word_right_after_an_added_token(style, legacy, tmp_path):
    from transformers import AutoTokenizer

    save(style(), tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    text = "the</s>the"
    assert reference.tokenize(text)[-1] == ("▁the" if legacy else "the")
    assert run_tool(tmp_path, [text])[1][0]["ids"] == reference.encode(text)
