"""Cache-aware placement on a real trace. Time is simulated, so the figures never vary."""

import subprocess
from pathlib import Path

from tests.support.server import baton_binary


def test_eight_caches_serve_a_trace_nearly_as_well_as_one(data_dir: Path):
    tool = baton_binary().parents[1] / "test-bin/placement_bench"
    trace = data_dir / "mooncake-conversation.jsonl"
    # Together the caches hold a third of the trace's distinct tokens, so eviction matters.
    command = [tool, "trace", trace, "1600000", "1", "cache-aware"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    header, *lines = (line.split() for line in output.splitlines())
    pooled, placed = (dict(zip(header, line, strict=True)) for line in lines)

    assert int(placed["cached_tokens"]) >= 0.9 * int(pooled["cached_tokens"]) > 0
    for load in ("max_requests", "max_computed", "max_sequences"):
        assert float(placed[load]) <= 1.3, load
