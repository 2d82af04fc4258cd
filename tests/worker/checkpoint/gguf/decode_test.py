"""Every ggml type decodes to the very floats that the `gguf` package gives."""

import subprocess

import gguf
import numpy as np
import pytest

from tests.support.gguf_models import QUANTIZED_TYPES, Tensor, Type, random_matrix, write_gguf
from tests.support.server import baton_binary

# Neither divides into the tool's tiles.
ROWS, COLS = 67, 1280


def decode(tensor: Tensor, tmp_path) -> np.ndarray:
    # The first tensor leaves the second at an odd address.
    tensors = {"first": Tensor(Type.MXFP4, np.zeros((1, 17), np.uint8)), "matrix": tensor}
    metadata = {"general.architecture": "llama", "general.alignment": 1}
    path = write_gguf(tmp_path / "matrix.gguf", metadata, tensors)
    tool = baton_binary().parents[1] / "test-bin/gguf_tool"
    output = subprocess.check_output([tool, path, "matrix"])
    return np.frombuffer(output, np.float32).reshape(len(tensor.data), -1)


@pytest.mark.parametrize("type", QUANTIZED_TYPES, ids=lambda type: type.name)
def test_random_blocks(type, tmp_path):
    tensor = random_matrix(type, ROWS, COLS, 0.02, np.random.default_rng(type.value))
    assert np.array_equal(decode(tensor, tmp_path), tensor.values())


def test_every_float16_scale(tmp_path):
    scales = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    blocks = np.hstack([scales, np.ones((len(scales), 32), np.uint8)])
    tensor = Tensor(Type.Q8_0, blocks.reshape(256, -1))
    with np.errstate(invalid="ignore"):
        assert np.array_equal(decode(tensor, tmp_path), tensor.values(), equal_nan=True)


def test_every_mxfp4_exponent_that_fits_a_float(tmp_path):
    codes = np.arange(16, dtype=np.uint8) * 17
    blocks = np.array([[exponent, *codes] for exponent in range(253)], np.uint8)
    assert np.array_equal(
        decode(Tensor(Type.MXFP4, blocks), tmp_path), gguf.dequantize(blocks, Type.MXFP4)
    )
