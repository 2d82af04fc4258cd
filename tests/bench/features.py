"""What grammars and adapters cost a batch of 64, against the same batch without them."""

import itertools
import json
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.support.server import Argument, Server, serve
from tests.support.streams import random_tokens

BATCH_SIZE = 64
INPUT_LEN, OUTPUT_LEN = 512, 256
NUM_ADAPTERS, RANK = 32, 16

# It cannot be completed within OUTPUT_LEN.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "kind": {"enum": ["person", "place", "thing"]},
            "score": {"type": "number", "minimum": 0, "maximum": 100},
            "note": {"type": "string", "maxLength": 40},
        },
        "required": ["name", "kind", "score", "note"],
    },
}

_seeds = itertools.count()


def throughput(server: Server, requests: list[dict[str, Any]]) -> float:
    """Output tokens over wall time, for BATCH_SIZE requests that take turns at these fields."""

    def run(fields: dict[str, Any]) -> None:
        request = {"prompt": random_tokens(INPUT_LEN, next(_seeds)), "max_tokens": OUTPUT_LEN}
        reply = server.http.post("/v1/completions", json=request | fields).raise_for_status()
        if reply.json()["usage"]["completion_tokens"] != OUTPUT_LEN:
            raise RuntimeError(f"a request ended early: {reply.text}")

    start = time.perf_counter()
    with ThreadPoolExecutor(BATCH_SIZE) as pool:
        list(pool.map(run, itertools.islice(itertools.cycle(requests), BATCH_SIZE)))
    return BATCH_SIZE * OUTPUT_LEN / (time.perf_counter() - start)


def write_adapters(shape: Path, folder: Path) -> list[str]:
    """Of every linear layer, with random values. Returns the arguments of --lora-modules."""
    config = json.loads((shape / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    sizes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"}
    sizes |= {f"self_attn.{name}_proj": (hidden, keys) for name in "kv"}
    sizes |= {f"mlp.{name}_proj": (hidden, inner) for name in ("gate", "up")}
    sizes["mlp.down_proj"] = (inner, hidden)
    header, size = {}, 0
    for layer, (name, (inputs, outputs)) in itertools.product(
        range(config["num_hidden_layers"]), sizes.items()
    ):
        for matrix, (rows, cols) in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            offsets = [size, size := size + 2 * rows * cols]
            key = f"base_model.model.model.layers.{layer}.{name}.lora_{matrix}.weight"
            header[key] = {"dtype": "BF16", "shape": [rows, cols], "data_offsets": offsets}
    # As the high byte of a bfloat16, these give any sign and a size between 1/128 and 1/32.
    data = bytearray(random.Random(0).randbytes(size))
    data[1::2] = data[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    text = json.dumps(header).encode()
    weights = folder / "weights"
    weights.write_bytes(len(text).to_bytes(8, "little") + text + data)
    # Their scales differ, so each takes a slot of its own.
    for index in range(NUM_ADAPTERS):
        (folder / str(index)).mkdir()
        (folder / f"{index}/adapter_model.safetensors").symlink_to(weights)
        settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 1 + index}
        (folder / f"{index}/adapter_config.json").write_text(json.dumps(settings))
    return [f"{index}={folder / str(index)}" for index in range(NUM_ADAPTERS)]


def run(shape: Path, tokenizer: Path, *flags: Argument) -> None:
    """`tokenizer` is the folder of a model whose vocabulary the masks are of."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in (shape / "config.json", *tokenizer.glob("tokenizer*.json")):
            shutil.copy(file, folder)
        flags += ("--load-format", "dummy", "--max-num-seqs", BATCH_SIZE)
        free = {"ignore_eos": True}
        with serve(folder, *flags) as server:
            # Random weights would otherwise never leave their first string.
            (quote,) = server.http.post("/tokenize", json={"prompt": '"'}).json()["tokens"]
            bias = {"logit_bias": {quote: 9}}
            masked = bias | {"guided_json": SCHEMA}
            warm_up = masked | {"prompt": [1] * INPUT_LEN, "max_tokens": 1, "n": BATCH_SIZE}
            server.http.post("/v1/completions", json=warm_up).raise_for_status()
            base, with_masks = (throughput(server, [fields]) for fields in (free | bias, masked))
        print(f"batch of {BATCH_SIZE}: {base:.0f} tok/s")
        print(f"  each with a JSON schema: {with_masks:.0f} tok/s, {with_masks / base:.1%}")

        modules = write_adapters(shape, folder)
        with serve(
            folder, *flags, "--max-loras", NUM_ADAPTERS, "--lora-modules", *modules
        ) as server:
            requests = [free | bias | {"model": str(index)} for index in range(NUM_ADAPTERS)]
            for what in ("while their slots fill", "in their slots"):
                rate = throughput(server, requests)
                print(f"  {NUM_ADAPTERS} adapters, {what}: {rate:.0f} tok/s, {rate / base:.1%}")
