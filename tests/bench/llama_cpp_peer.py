"""Baton's CPU back end against llama.cpp, on the same GGUF files and the same threads.

python -m tests.bench.llama_cpp_peer [--shape FOLDER] [--threads N] [--rounds N] [q4_k_m] [q8_0]

It needs llama-cpp-python from its source package, which compiles for the machine that installs it:
pip install --no-binary llama-cpp-python llama-cpp-python
On a machine with AMX use GCC 14: GCC 12 drops the tiles' configuration, and llama.cpp then crashes.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.bench.run import bench
from tests.support.server import REPOSITORY, Server, serve

# Its weights are many times larger than any cache.
SHAPE = REPOSITORY / "tests/bench/llama-1b"
MIXES = ("q4_k_m", "q8_0")
INPUT_LEN = 512
OUTPUT_LEN = 33
# Lets the engine that ran last stop spinning.
PAUSE_SECONDS = 0.1


class Rates(NamedTuple):
    """In tokens per second. Decoding counts the tokens after the first."""

    prompt: float
    decode: float

    def __str__(self) -> str:
        return f"{self.prompt:.1f} and {self.decode:.1f}"


def random_blocks(kind: Type, count: int) -> np.ndarray:
    """Random codes, under scales that give the weights a standard deviation near 0.02."""
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (count, block_bytes), dtype=np.uint8)
    if kind == Type.Q4_K:
        blocks[:, :4] = np.array([8e-5, 6e-4], np.float16).view(np.uint8)
    elif kind == Type.Q6_K:
        blocks[:, 192:208] = 16
        blocks[:, 208:] = np.array([7e-5], np.float16).view(np.uint8)
    else:
        blocks[:, :2] = np.array([2.7e-4], np.float16).view(np.uint8)
    return blocks


def matrices(config: dict[str, Any], mix: str) -> Iterator[tuple[str, Type, int, int]]:
    """The name, type, rows and columns of each, with the types that llama-quantize chooses."""
    base, wider = (Type.Q4_K, Type.Q6_K) if mix == "q4_k_m" else (Type.Q8_0, Type.Q8_0)
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    kv_size = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layers = config["num_hidden_layers"]
    tied = config["tie_word_embeddings"]
    yield "token_embd", wider if tied else base, config["vocab_size"], hidden
    if not tied:
        yield "output", wider, config["vocab_size"], hidden
    for layer in range(layers):
        at_an_end = not layers // 8 <= layer < 7 * layers // 8
        sensitive = wider if at_an_end or (layer - layers // 8) % 3 == 2 else base
        yield f"blk.{layer}.attn_q", base, hidden, hidden
        yield f"blk.{layer}.attn_k", base, kv_size, hidden
        yield f"blk.{layer}.attn_v", sensitive, kv_size, hidden
        yield f"blk.{layer}.attn_output", base, hidden, hidden
        yield f"blk.{layer}.ffn_gate", base, wide, hidden
        yield f"blk.{layer}.ffn_up", base, wide, hidden
        yield f"blk.{layer}.ffn_down", sensitive, hidden, wide


def write_gguf(config: dict[str, Any], mix: str, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(2 * INPUT_LEN)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    gain = np.ones(config["hidden_size"], np.float32)
    writer.add_tensor("output_norm.weight", gain)
    for layer in range(config["num_hidden_layers"]):
        writer.add_tensor(f"blk.{layer}.attn_norm.weight", gain)
        writer.add_tensor(f"blk.{layer}.ffn_norm.weight", gain)
    # A prime number of blocks, repeated, is quick to make and gives every row different values.
    pools = {kind: random_blocks(kind, 100_003) for kind in (Type.Q4_K, Type.Q6_K, Type.Q8_0)}
    for index, (name, kind, rows, cols) in enumerate(matrices(config, mix)):
        block_cols, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        pool = np.roll(pools[kind], 1009 * index, axis=0)
        data = np.resize(pool, (rows, cols // block_cols * block_bytes))
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """The library with its defaults, driven as llama-bench does: no server, and no sampling."""

    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        self._api = llama_cpp
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = 2 * INPUT_LEN
        options.n_threads = options.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model, options)

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)

    def describe(self) -> str:
        features = self._api.llama_print_system_info().decode().replace(" = 1 |", "")
        return f"llama-cpp-python {self._api.__version__}, {features.strip()}"

    def _step(self, tokens: range) -> None:
        array = (self._api.llama_token * len(tokens))(*tokens)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        self._api.llama_synchronize(self._context)

    def measure(self) -> Rates:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        start = time.perf_counter()
        self._step(range(INPUT_LEN))
        first_token = time.perf_counter()
        for token in range(OUTPUT_LEN - 1):
            self._step(range(token, token + 1))
        end = time.perf_counter()
        return Rates(INPUT_LEN / (first_token - start), (OUTPUT_LEN - 1) / (end - first_token))


def measure_baton(server: Server) -> Rates:
    lengths = {"input_len": INPUT_LEN, "output_len": OUTPUT_LEN}
    report = bench(server, **lengths, num_prompts=1, max_concurrency=1, num_warmups=0)
    seconds = report["time_to_first_token_ms"]["p50"] / 1000
    return Rates(INPUT_LEN / seconds, report["decode_tokens_per_second"])


def compare(path: Path, threads: int, rounds: int) -> None:
    """The engines take turns, so that a busy spell of the machine slows both."""
    ours, theirs = [], []
    with (
        serve(path, "--device", "cpu", "--threads", threads) as server,
        contextlib.closing(LlamaCpp(path, threads)) as peer,
    ):
        print(f"{path.stem}, {path.stat().st_size / 1e9:.2f} GB, {threads} threads")
        print("  Baton,", *re.findall(r"CPU \(.*?\)", server.log())[:1])
        print(f"  {peer.describe()}")
        for index in range(1 + rounds):
            time.sleep(PAUSE_SECONDS)
            ours.append(measure_baton(server))
            print(f"  round {index}: Baton {ours[-1]}", end="", flush=True)
            time.sleep(PAUSE_SECONDS)
            theirs.append(peer.measure())
            print(f"; llama.cpp {theirs[-1]}")
    for index, phase in enumerate(Rates._fields):
        # Round 0 warms up.
        baton, other = (statistics.median(r[index] for r in runs[1:]) for runs in (ours, theirs))
        print(f"  {phase}: {baton:.1f} tok/s, llama.cpp {other:.1f}, {baton / other:.2f}x")


def run(shape: Path, mixes: list[str], threads: int, rounds: int) -> None:
    config = json.loads((shape / "config.json").read_text())
    for mix in mixes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{shape.name}-{mix}.gguf")
            write_gguf(config, mix, path)
            compare(path, threads, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mixes", nargs="*", help=f"any of {MIXES}; by default all")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="the figures are their medians")
    arguments = parser.parse_args()
    if unknown := set(arguments.mixes) - set(MIXES):
        parser.error(f"there is no mix called {', '.join(unknown)}")
    run(arguments.shape, arguments.mixes or list(MIXES), arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
