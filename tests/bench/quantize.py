"""How long `baton quantize` takes on a whole model, and how much host memory it needs.

`python -m tests.bench.quantize CHECKPOINT [METHOD...]` runs it alone.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tests.support.server import baton_binary

NUM_SAMPLES, SAMPLE_TOKENS = 128, 512


def run(checkpoint: Path, methods: Sequence[str] = ("nvfp4", "awq")) -> None:
    """`checkpoint` is a plain model's folder. Each copy is written beside it, and removed."""
    for method in methods:
        with tempfile.TemporaryDirectory(dir=checkpoint.parent) as name:
            command: list[str | Path] = [baton_binary(), "quantize", checkpoint, Path(name) / "out"]
            command += ["--method", method, "--json", "--log-level", "warning"]
            if method.startswith(("awq", "e8p")):
                # Random letters give any tokenizer at least a token for every four.
                letters = random.Random(0).choices(
                    range(32, 127), k=4 * NUM_SAMPLES * SAMPLE_TOKENS
                )
                (text := Path(name) / "text").write_bytes(bytes(letters))
                command += ["--text", text, f"--num-samples={NUM_SAMPLES}"]
                command += [f"--ctx-size={SAMPLE_TOKENS}"]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                output = process.stdout.read() if process.stdout else b""
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status != 0:
            raise RuntimeError(f"--method {method} failed")
        report = json.loads(output)
        print(
            f"{method}: {len(report['layers'])} layers in {seconds:.1f} s, "
            f"{report['source_bytes'] / 1e9:.2f} GB to {report['bytes'] / 1e9:.2f} GB, "
            f"weight error {report['layers'][-1]['weight_error']:.1%}, "
            f"peak resident memory {usage.ru_maxrss / 2**20:.1f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    run(Path(sys.argv[1]), *([sys.argv[2:]] if sys.argv[2:] else []))
