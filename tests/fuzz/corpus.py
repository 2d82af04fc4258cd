"""corpus.py FOLDER: writes the inputs that fuzzing starts from, in a folder for each target."""

import json
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.gguf_conversion import ARCHITECTURES, convert_model
from tests.support.gguf_models import Metadata, Tensor, write_gguf
from tests.support.parity import load_reference
from tests.support.server import REPOSITORY
from tests.support.streams import EVERY_SAMPLER
from tests.support.tiny_models import TINY_MODELS, write_tiny_model

FIXTURES = REPOSITORY / "tests/worker/checkpoint/importers/fixtures"
TEXT = "<s>Ab ab  é 12\n中[T] a's"
SCHEMA = {
    "type": "object",
    "required": ["a"],
    "additionalProperties": {"type": ["boolean", "null"]},
    "$defs": {"node": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}},
    "properties": {
        "a": {"type": "string", "pattern": r"^(?:[a-c]|\d){1,4}é?$", "minLength": 1},
        "b": {"anyOf": [{"$ref": "#/$defs/node"}, {"enum": [1, "x"]}, {"const": {}}]},
        "c": {"type": "integer", "minimum": -15, "exclusiveMaximum": 300},
        "d": {"allOf": [{"type": "number", "maximum": 2.5}, {"minimum": 0.25}]},
        "e": {"type": "array", "prefixItems": [{"type": "string", "format": "date"}]},
    },
}


def safetensors() -> Iterator[bytes]:
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [4, 16]},
        "b": {"dtype": "I32", "shape": [], "data_offsets": [0, 4]},
        "c": {"dtype": "F8_E4M3", "shape": [0, 9], "data_offsets": [4, 4]},
    }
    text = json.dumps(header).encode()
    yield struct.pack("<Q", len(text)) + text + bytes(16)


def describe(folder: Path) -> dict[str, Any]:
    """The folder's settings, and its tensors with their first bytes."""
    description = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        contents = path.read_bytes()
        start = 8 + int.from_bytes(contents[:8], "little")
        for name, entry in json.loads(contents[8:start]).items():
            if name != "__metadata__":
                begin, end = entry.pop("data_offsets")
                matters = folder.is_relative_to(FIXTURES) and end - begin <= 1024
                tensors[name] = entry | {"bytes": list(contents[start:][begin:end]) * matters}
    return dict(sorted(description.items())) | {"tensors": tensors}


def checkpoints() -> Iterator[object]:
    for name in TINY_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            yield describe(write_tiny_model(name, Path(folder)))
    for fixture in sorted(FIXTURES.iterdir()):
        description = describe(fixture)
        rows, cols = description["tensors"].pop("expected")["shape"]
        matrix = {"module": "model.layers.0.mlp.down_proj", "rows": rows, "cols": cols}
        yield description | {"matrix": matrix}


def header_of(path: Path) -> bytes:
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def smallest_llama(path: Path, vocabulary: Metadata, type: Type) -> Path:
    width, tokens = 256, ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "Ġ", "<0x41>"]
    sizes = {"embedding_length": width, "feed_forward_length": width, "block_count": 1}
    sizes |= {"context_length": 64, "attention.head_count": 4}
    vocabulary = vocabulary | {"tokens": tokens, "token_type": [2, 3, 3, 1, 1, 1, 1, 4, 6]}
    metadata = {"general.architecture": "llama", "llama.attention.layer_norm_rms_epsilon": 1e-5}
    metadata |= {f"llama.{key}": size for key, size in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.chat_template": "{{ bos_token }}"}

    def matrix(rows: int) -> Tensor:
        shape = gguf.quant_shape_to_byte_shape((rows, width), type)
        return Tensor(type, torch.zeros(shape, dtype=torch.uint8).numpy())

    gain = Tensor.of(torch.ones(width).numpy())
    tensors = {"token_embd": matrix(len(tokens)), "output_norm": gain}
    tensors |= {"blk.0.attn_norm": gain, "blk.0.ffn_norm": gain}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = matrix(width)
    return write_gguf(path, metadata, {f"{name}.weight": each for name, each in tensors.items()})


def gguf_headers() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        byte_level = {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b"], "bos_token_id": 1}
        yield header_of(smallest_llama(path, byte_level, Type.Q4_K))
        pieces = {"model": "llama", "scores": [-1.0] * 9, "add_bos_token": True}
        yield header_of(smallest_llama(path, pieces, Type.Q6_K))
        by_type = {tiny.config["model_type"]: name for name, tiny in TINY_MODELS.items()}
        for name in (by_type[model_type] for model_type in ARCHITECTURES):
            model = load_reference(write_tiny_model(name, Path(folder, name)), torch.float32)
            yield header_of(convert_model(model, path, Type.Q8_0, split_latent=True))


def tokenizers() -> Iterator[object]:
    pieces = ["<unk>", "a", "b", "ab", "▁", "▁ab", "Ġ", "Ġab", "1", "<0xC3>", "<0xA9>"]
    merges = [("a", "b"), ("▁", "ab"), ("Ġ", "ab")]
    words = pre.Split(Regex(r" ?\p{L}+|\s+(?!\S)"), "isolated")
    stages = [
        (norm.NFC(), pre.Sequence([words, pre.Digits(), pre.ByteLevel()]), decoders.ByteLevel()),
        (norm.Sequence([norm.NFKC(), norm.Lowercase()]), pre.Metaspace(), decoders.Metaspace()),
        (
            norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]),
            pre.Split("1", "merged_with_next"),
            decoders.Sequence(
                [
                    decoders.Replace("▁", " "),
                    decoders.ByteFallback(),
                    decoders.Fuse(),
                    decoders.Strip(" ", 1, 0),
                ]
            ),
        ),
    ]
    for index, (normalizer, splitter, decoder) in enumerate(stages):
        ids = {piece: number for number, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=index > 0))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
        tokenizer.decoder = decoder
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.add_tokens([AddedToken("[T]", lstrip=True, rstrip=True, normalized=True)])
        bos = [("<s>", len(pieces))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
        config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
        config |= {"added_tokens_decoder": {"20": {"content": "</s>", "special": True}}}
        files = {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": config}
        yield files | {"text": TEXT}


def templates() -> Iterator[bytes]:
    snippets = REPOSITORY / "tests/router/text/jinja/snippets.txt"
    for line in snippets.read_text(encoding="utf-8").split("\n"):
        if line and not line.startswith("#"):
            yield line.removeprefix("!").replace("⏎", "\n").replace("␍", "\r").encode()


def requests() -> Iterator[object]:
    """Each is a route and its body."""
    common = {"max_tokens": 9, "n": 2, "seed": 1, "stop": ["a", "é"], "stop_token_ids": [7]}
    common |= {"temperature": 0.5, "logit_bias": {"3": 1}, "min_tokens": 1}
    user = {"role": "user", "content": TEXT}
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ]
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    yield {"chat": {"messages": [user], "logprobs": True, "top_logprobs": 2} | common | stream}
    yield {"chat": {"messages": messages, "tools": [tool], "tool_choice": "required"}}
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    yield {"chat": {"messages": [user], "response_format": schema}}
    for kind in (
        {"regex": r"(a|[^b-d\s]+){2,3}\."},
        {"choice": ["a"]},
        {"grammar": 'root ::= "a"'},
    ):
        yield {"completions": {"prompt": TEXT, "structured_outputs": kind}}
    yield {"completions": {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1} | common}
    yield {"completions": {"prompt": "a", "dry_sequence_breakers": ["a"]} | EVERY_SAMPLER}
    yield {"completions": {"prompt": "abc", "use_beam_search": True, "best_of": 3}}
    yield {"completions": {"prompt": "abc", "truncate_prompt_tokens": 2, "allowed_token_ids": [1]}}
    yield {"tokenize": {"messages": [user], "return_token_strs": True}}
    yield {"detokenize": {"tokens": [97, 195]}}
    lengths = {"max_length": 4, "max_context_length": 16}
    order = {"sampler_order": [6, 0, 1, 3, 4, 2, 5], "rep_pen": 1.1, "stop_sequence": ["a"]}
    yield {"kobold": {"prompt": TEXT, "memory": "ab"} | lengths | order}
    yield {"Generate": {"tokens": {"ids": [1]}, "sampling": common | EVERY_SAMPLER}}
    conversation = {"messages": [user], "tools_json": [json.dumps(tool)]}
    yield {"Chat": {"conversation": conversation, "sampling": common, "tool_name": "f"}}


def handoff_messages() -> Iterator[bytes]:
    """Written from the description in handoff_wire.h."""
    version, text = 2, struct.pack("<I2s", 2, b"ab")
    request = 5 * text + struct.pack("<QII16sII??", 4096, 8, 1, bytes(16), 0, 2, True, False)
    bodies = [request, b"", b"", bytes(4), text, bytes(8), bytes(4), b""]
    for kind, body in enumerate(bodies):
        yield struct.pack("<BBQ", version, kind, 7) + body
    yield struct.pack("<BIII", version, 1, 0, 2) + text


SEEDS: dict[str, Callable[[], Iterator[object]]] = {
    "safetensors": safetensors,
    "checkpoint": checkpoints,
    "gguf": gguf_headers,
    "tokenizer": tokenizers,
    "jinja": templates,
    "request": requests,
    "handoff": handoff_messages,
}


def write_corpus(target: str, folder: Path) -> int:
    """Returns how many inputs there are."""
    folder.mkdir(parents=True, exist_ok=True)
    seeds = list(SEEDS[target]())
    for index, seed in enumerate(seeds):
        contents = seed if isinstance(seed, bytes) else json.dumps(seed).encode()
        (folder / f"seed-{index:03}").write_bytes(contents)
    return len(seeds)


if __name__ == "__main__":
    for each in SEEDS:
        write_corpus(each, Path(sys.argv[1], each))
