"""The models that benchmarks run: folders with a config.json and no weights."""

from tests.support.server import REPOSITORY

GPU_SHAPE = REPOSITORY / "tests/bench/llama-8b"
# Four of these fit on one GPU.
SHARED_GPU_SHAPE = REPOSITORY / "tests/bench/llama-3b"
CPU_SHAPE = REPOSITORY / "tests/bench/llama-360m"
EXPERTS_SHAPE = REPOSITORY / "tests/bench/qwen3-30b-a3b"
