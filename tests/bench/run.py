"""`./dev bench`: measures the figures in docs/performance.md, and their baselines, in one run."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.bench import chart, cluster, features, quantize, router, speculation
from tests.bench.shapes import CPU_SHAPE, EXPERTS_SHAPE, GPU_SHAPE
from tests.support.server import CHAT_MODEL, REPOSITORY, Server, baton_binary, find_model, serve
from tests.support.streams import EVERY_SAMPLER, random_tokens, running

GPU_MEMORY_UTILIZATION = 0.9
GPU_FLAGS = ("--device", "cuda", "--gpu-memory-utilization", GPU_MEMORY_UTILIZATION)
ALONE = {"max_concurrency": 1, "num_warmups": 1}
# Prompts then ride along with the running streams' tokens; see docs/performance.md.
SMALL_STEPS = ("--max-num-batched-tokens", 512)
# Each encoding, with the type of activations that its checkpoints usually have.
QUANTIZATIONS = {
    "awq": "float16",
    "w4a16": "bfloat16",
    "q4_k_m": "bfloat16",
    "nvfp4": "bfloat16",
    "mxfp4": "bfloat16",
    "fp8": "bfloat16",
    "e8p": "float16",
}

_seeds = itertools.count(1)


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True, cwd=REPOSITORY)


def baseline(*arguments: object) -> str:
    return output_of(sys.executable, "-m", "tests.bench.baselines", *arguments)


def run_tool(name: str, *arguments: object) -> None:
    print(output_of(REPOSITORY / "build/test-bin" / name, *arguments), end="")


def kernel_bench(*arguments: object) -> None:
    run_tool("kernel_bench", GPU_SHAPE, *arguments)


def checkpoint(shape: Path, cache: Path) -> Path:
    """A checkpoint of random weights, written on first use."""
    folder = cache / shape.name
    if not (folder / "config.json").exists():
        baseline("checkpoint", shape, folder)
    return folder


def fill_page_cache(folder: Path) -> None:
    """Some hosts drop pages that have gone unread for a minute or two."""
    buffer = bytearray(1 << 24)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def bench(server: Server, **flags: float) -> Any:
    """The report of `baton bench`. Every call has a new seed, so no prompt is ever cached."""
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    words += [f"--target={server.grpc_target}", f"--seed={next(_seeds)}", "--json"]
    report = json.loads(output_of(baton_binary(), "bench", *words))
    if report["failed"] or report["cached_tokens"]:
        raise RuntimeError(f"the run is not valid: {report}")
    return report


@contextlib.contextmanager
def readings(read: Callable[[], float], period: float) -> Iterator[list[float]]:
    """Polls `read` during the block, and yields the list of its values."""
    values: list[float] = []
    done = threading.Event()

    def poll() -> None:
        while not done.wait(period):
            values.append(read())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield values
    finally:
        done.set()
        thread.join()


def private_bytes() -> float:
    """Anonymous and shared (which includes pinned) memory of every process started from here."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{child.pid}/status").read_text().splitlines():
                if line.startswith(("RssAnon", "RssShmem")):
                    total += int(line.split()[1]) * 1024
    return total


def query_gpu(field: str) -> float:
    query = ["--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(output_of("nvidia-smi", *query))


def idle_core_fraction(server: Server, seconds: float = 5) -> float:
    """Of the busiest of the server's processes."""
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children()]
    for process in processes:
        process.cpu_percent()
    time.sleep(seconds)
    return float(max(process.cpu_percent() for process in processes)) / 100


def check_finite(server: Server) -> None:
    """Random weights that overflowed would give flat or clamped logprobs, and flatter the GPU."""
    request = {"prompt": list(range(1000)), "max_tokens": 8, "temperature": 0, "logprobs": 0}
    reply = server.http.post("/v1/completions", json=request).raise_for_status().json()
    logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
    if not all(-11 < logprob < 0 for logprob in logprobs):
        raise RuntimeError(f"the random model's logprobs are not sane: {logprobs}")


def measure_single(server: Server, name: str, **sampling: float) -> None:
    single = bench(server, input_len=1024, output_len=256, num_prompts=2, **ALONE, **sampling)
    print(f"single, {name}: {single['decode_tokens_per_second']:.1f} tok/s")


def measure_prefill(server: Server, name: str, input_len: int = 8192) -> None:
    prefill = bench(server, input_len=input_len, output_len=1, num_prompts=7, **ALONE)
    print(f"prefill of {input_len}, {name}: {prefill['time_to_first_token_ms']['p50']:.1f} ms")


def measure_load(server: Server, name: str) -> None:
    with (
        readings(lambda: query_gpu("memory.used"), 1) as memory,
        readings(lambda: query_gpu("utilization.gpu"), 0.5) as busy,
    ):
        load = bench(server, input_len=1000, output_len=1000, num_prompts=1024, max_concurrency=512)
    print(f"{name}: {load['output_tokens_per_second']:.0f} tok/s")
    first, gap = load["time_to_first_token_ms"], load["gap_between_outputs_ms"]
    print(f"  first token after {first['mean'] / 1000:.1f} s on average; gaps in ms: {gap}")
    print(f"  preemptions: {server.metric('baton_num_preemptions_total'):.0f}")
    peak = max(memory) / query_gpu("memory.total")
    print(f"  peak GPU memory: {peak:.2%}, of {GPU_MEMORY_UTILIZATION:.0%} allowed")
    print(f"  time with no kernel running: {100 - statistics.fmean(busy):.1f}%")


def run_gpu(cache: Path, sections: list[str]) -> None:
    model = checkpoint(GPU_SHAPE, cache)
    fill_page_cache(model)
    with contextlib.ExitStack() as stack:
        with readings(private_bytes, 0.05) as memory:
            start = time.perf_counter()
            server = stack.enter_context(serve(model, *GPU_FLAGS))
            first = {"prompt": [1], "max_tokens": 1}
            server.http.post("/v1/completions", json=first).raise_for_status()
            print(f"cold: {time.perf_counter() - start:.1f} s")
        print(f"  peak private host memory: {max(memory) / 1e9:.2f} GB")
        print(server.log(), end="", file=sys.stderr)
        check_finite(server)
        if "serve" in sections:
            measure_single(server, "greedy")
            measure_single(server, "top-p", temperature=0.8, top_p=0.95)
            measure_prefill(server, "bfloat16")
        if "load" in sections:
            measure_load(server, "load")
        print(f"idle: {idle_core_fraction(server):.1%} of a core")
    if "serve" in sections:
        print(f"single, PyTorch graph: {float(baseline('graph', GPU_SHAPE, 1024)):.1f} tok/s")


def run_small_steps(cache: Path, name: str, *flags: str) -> None:
    with serve(checkpoint(GPU_SHAPE, cache), *GPU_FLAGS, *SMALL_STEPS, *flags) as server:
        measure_single(server, name)
        measure_load(server, f"load, {name}")


def serve_quantized(name: str, *flags: str | int) -> contextlib.AbstractContextManager[Server]:
    weights = ("--load-format", "dummy", "--quantization", name, "--dtype", QUANTIZATIONS[name])
    return serve(GPU_SHAPE, *GPU_FLAGS, *weights, *flags)


def run_quantized() -> None:
    for name in QUANTIZATIONS:
        with serve_quantized(name) as server:
            check_finite(server)
            measure_single(server, name)
            measure_prefill(server, name)
    kernel_bench("--quantization", "w4a16", "--rows", "1,16,64,256", "gemms")


def run_fp8() -> None:
    limits = ("--max-num-seqs", 512, "--max-num-batched-tokens", 2048)
    with serve_quantized("fp8", "--kv-cache-dtype", "fp8", *limits) as server:
        check_finite(server)
        measure_load(server, "load, FP8 with FP8 KV")
    with serve_quantized("fp8", "--kv-cache-dtype", "fp8", "--max-num-seqs", 1024) as server:
        short = bench(server, input_len=128, output_len=128, num_prompts=2048, max_concurrency=2048)
        print(f"128 in and 128 out, FP8 with FP8 KV: {short['output_tokens_per_second']:.0f} tok/s")


def run_curves(path: Path) -> None:
    """Each point is one wave of requests, and its time includes their prompts."""
    lengths = {"input_len": 256, "output_len": 256}
    servers = {
        "bfloat16": serve(GPU_SHAPE, *GPU_FLAGS, "--load-format", "dummy"),
        "FP8 with FP8 KV": serve_quantized("fp8", "--kv-cache-dtype", "fp8"),
        "W4A16": serve_quantized("w4a16"),
    }
    curves: dict[str, list[chart.Point]] = {name: [] for name in servers}
    for name, starting in servers.items():
        with starting as server:
            for streams in (1, 16, 64, 128, 256):
                report = bench(server, **lengths, num_prompts=streams, max_concurrency=streams)
                rate, pause = report["output_tokens_per_second"], report["time_per_output_token_ms"]
                curves[name].append(chart.Point(streams, rate, pause["p50"]))
                print(f"curve, {name}, {streams}: {rate:.0f} tok/s, {pause['p50']:.2f} ms a token")
    chart.draw(curves, "8B, 256 tokens in and 256 out, by number of streams", path)


def run_experts() -> None:
    for name, flags in {"Q4_K_M": ("--quantization", "q4_k_m"), "bfloat16": ()}.items():
        with serve(EXPERTS_SHAPE, *GPU_FLAGS, "--load-format", "dummy", *flags) as server:
            check_finite(server)
            measure_single(server, f"30B-A3B in {name}")
            measure_prefill(server, f"30B-A3B in {name}", input_len=2048)
    run_tool("mixture_bench", "gpu", "plain", "fp8", "q4_k")
    run_tool("latent_bench")


def run_cpu_experts() -> None:
    small_gpu = ("--gpu-memory-utilization", 6e9 / 2**20 / query_gpu("memory.total"))
    flags = ("--load-format", "dummy", "--quantization", "q4_k_m", "--cpu-experts", "all")
    limits = ("--max-model-len", 8192, "--max-num-seqs", 16, "--max-num-batched-tokens", 2048)
    with (
        readings(private_bytes, 0.5) as host,
        readings(lambda: query_gpu("memory.used"), 2) as gpu,
        serve(EXPERTS_SHAPE, "--device", "cuda", *small_gpu, *flags, *limits) as server,
    ):
        check_finite(server)
        measure_single(server, "30B-A3B with its experts on the CPU")
        measure_prefill(server, "30B-A3B with its experts on the CPU", input_len=2048)
    print(f"  peak memory: GPU {max(gpu) * 2**20 / 1e9:.2f} GB, host {max(host) / 1e9:.2f} GB")


def run_samplers() -> None:
    """A batch of 64, of which one request has the samplers named."""
    every = EVERY_SAMPLER | {"skew": 0.1}
    # With no cut before them, the costliest stages see the whole vocabulary.
    wide = every | {"top_k": 0, "top_p": 0.9999, "top_a": 1e-6, "min_p": 1e-9, "nsigma": 20}
    with serve(GPU_SHAPE, *GPU_FLAGS, "--load-format", "dummy") as server:
        for seed, (name, fields) in enumerate(
            {"none": {}, "all": every, "all, wide": wide}.items()
        ):
            request = {"prompt": random_tokens(128, seed), "max_tokens": 4096, "ignore_eos": True}
            with running(server, [request | fields]):
                others = bench(
                    server, input_len=128, output_len=256, num_prompts=63, max_concurrency=63
                )
            print(f"samplers, {name}: {others['time_per_output_token_ms']['p50']:.2f} ms a token")


def run_placement() -> None:
    run_tool("placement_bench", "latency")
    if data := os.environ.get("BATON_TEST_DATA"):
        run_tool("placement_bench", "trace", Path(data, "mooncake-conversation.jsonl"))
    else:
        print("the trace is not replayed, since BATON_TEST_DATA is unset")


def run_scaling() -> None:
    files = [find_model(CHAT_MODEL)]
    if data := os.environ.get("BATON_TEST_DATA"):
        files += [Path(data, "vocab/llama-spm.gguf"), *sorted(Path(data).glob("templates/*.jinja"))]
    else:
        print("SentencePiece and templates are not measured, since BATON_TEST_DATA is unset")
    run_tool("scaling_bench", *files)


def run_cpu(cache: Path) -> None:
    model = checkpoint(CPU_SHAPE, cache)
    threads = len(os.sched_getaffinity(0))
    input_len, output_len = 128, 64
    with serve(model, "--device", "cpu", "--threads", threads) as server:
        lengths = {"input_len": input_len, "output_len": output_len}
        report = bench(server, **lengths, num_prompts=3, max_concurrency=1, num_warmups=1)
    print(f"CPU single, {threads} threads: {report['decode_tokens_per_second']:.1f} tok/s")
    for dtype in ("float32", "bfloat16"):
        rate = float(baseline("generate", model, dtype, threads, input_len, output_len))
        print(f"CPU single, transformers in {dtype}: {rate:.1f} tok/s")


def main() -> None:
    on_gpu = [
        "kernels",
        "serve",
        "load",
        "quantized",
        "fp8",
        "curves",
        "experts",
        "cpu-experts",
        "quantize",
        "samplers",
        "features",
        "small-steps",
        "deterministic",
        "handoff",
    ]
    anywhere = ["placement", "routing", "router", "scaling", "cpu", "speculation"]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"any of {on_gpu}, which need a GPU, and of {anywhere}; by default all that can run. "
        "Also gguf, which needs llama-cpp-python",
    )
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=REPOSITORY / "build/bench",
        help="where the random checkpoints (17 GB) are kept, and the chart is written",
    )
    arguments = parser.parse_args()
    has_gpu = Path("/dev/nvidiactl").exists()
    sections = arguments.sections or (on_gpu + anywhere if has_gpu else anywhere)
    if unknown := set(sections) - {*on_gpu, *anywhere, "gguf"}:
        parser.error(f"there is no section called {', '.join(unknown)}")

    if "kernels" in sections:
        kernel_bench("attention", "linear", "sample", "decode", "prefill")
        kernel_bench("--tensor-parallel-size", 2, "--rows", "1,32,256", "decode")
    if {"serve", "load"} & set(sections):
        run_gpu(arguments.checkpoints, sections)
    if "quantized" in sections:
        run_quantized()
    if "fp8" in sections:
        run_fp8()
    if "curves" in sections:
        run_curves(arguments.checkpoints / "latency-throughput.svg")
    if "experts" in sections:
        run_experts()
    if "cpu-experts" in sections:
        run_cpu_experts()
    if "quantize" in sections:
        quantize.run(checkpoint(GPU_SHAPE, arguments.checkpoints))
    if "samplers" in sections:
        run_samplers()
    if "features" in sections:
        features.run(GPU_SHAPE, find_model(CHAT_MODEL), *GPU_FLAGS)
        run_tool("adapt_bench")
    if "small-steps" in sections:
        run_small_steps(arguments.checkpoints, "small steps")
    if "deterministic" in sections:
        run_small_steps(arguments.checkpoints, "small steps, deterministic", "--deterministic")
    if "placement" in sections:
        run_placement()
    if "routing" in sections:
        for workload in cluster.GPU_CONVERSATIONS if has_gpu else [cluster.CPU_CONVERSATIONS]:
            cluster.run_routing(workload)
    if "router" in sections:
        router.run()
    if "scaling" in sections:
        run_scaling()
    if "cpu" in sections:
        run_cpu(arguments.checkpoints)
    if "speculation" in sections:
        speculation.compare(find_model(CHAT_MODEL), flags=("--device", "auto"))
    if "gguf" in sections:
        print(output_of(sys.executable, "-m", "tests.bench.llama_cpp_peer"), end="")
    if "handoff" in sections:
        cluster.run_handoff(cluster.FULL_SCALE)


if __name__ == "__main__":
    main()
