"""The tests' own packers write the words that GPTQModel, AutoAWQ and compressed-tensors write."""

import numpy as np
import pytest
from support.formats import Awq, Codes, CompressedTensors, Gptq


@pytest.mark.parametrize(
    ("format", "tensor", "index", "word"),
    [
        (Gptq(), "qweight", (0, 1), 0xA9876543),
        (Gptq(), "qzeros", (0, 0), 0xEB8763F2),
        (Gptq(version=2), "qzeros", (0, 0), 0xFC987503),
        (Gptq(bits=8), "qweight", (1, 0), 0x08070605),
        (Awq(), "qweight", (1, 0), 0x0C84EA62),
        (Awq(), "qzeros", (0, 0), 0xF970C853),
        (CompressedTensors(), "weight_packed", (1, 0), 0xA9876543),
        (CompressedTensors(symmetric=False), "weight_zero_point", (0, 0), 0xFC987503),
    ],
)
def test_packed_word(format, tensor, index, word):
    rows, columns = np.indices((8, 8))
    zeros = np.array([[3, 0, 5, 7, 8, 9, 12, 15]]).T
    matrix = Codes(format, (2 * rows + columns + 1) % 16, zeros, np.full((8, 1), 0.5), np.zeros(8, int))
    assert int(format.encode(matrix)[tensor][index]) % 2**32 == word
    assert matrix.dequantize()[[0, 1, 2], [0, 0, 3]].tolist() == [-1, 1.5, 1.5]
