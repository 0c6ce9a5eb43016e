"""Random panels and rows for the integer kernels."""

import gguf
import numpy as np

from tokenrail.kernels.cpu.formats import BLOCK

# Where a block's float16 scale and any minimum are, if not in its first two bytes alone.
_HALVES_AT = {
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_blocks(kind, rows, inputs):
    """`[rows, bytes]` in GGUF's layout, with every code and multiplier, and their weights."""
    code = gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[code]
    chance = np.random.default_rng(code)
    blocks = chance.integers(0, 256, (rows * inputs // size, block_bytes), np.uint8)
    # The first row has the largest codes, and the second the smallest.
    blocks[: inputs // size], blocks[inputs // size : 2 * inputs // size] = 0xFF, 0x80
    if kind == "MXFP4":
        blocks[: inputs // size] = 0x77
        blocks[:, 0] = chance.integers(119, 125, len(blocks))
    for at in _HALVES_AT.get(kind, (0,)):
        blocks[:, at : at + 2].view(np.float16)[:, 0] = chance.normal(0, 1e-3, len(blocks))
    data = blocks.reshape(rows, -1)
    return data, gguf.dequantize(data, code)


def random_rows(weights, count):
    """The codes, as `[count, blocks, BLOCK]`, and the scales of rows to multiply `weights` by."""
    chance = np.random.default_rng(count)
    codes = chance.integers(-127, 128, (count, weights.shape[1] // BLOCK, BLOCK))
    # These make the largest sums that 16 bits must hold.
    codes[0], codes[1] = 127, np.where(weights[2] < 0, -127, 127).reshape(-1, BLOCK)
    return codes, 2.0 ** chance.integers(-9, -5, codes.shape[:2])


def records_of(codes, scales):
    """What `round_block` writes for `[rows, blocks, BLOCK]` codes, worked out from its contract."""
    records = np.zeros((*codes.shape[:2], 16), np.int32)
    records[..., :8] = codes.astype(np.int8).view(np.int32)
    base = (1.5 * 2**23 * scales).astype(np.float32).view(np.int32)
    total, halves = codes.sum(2), codes.reshape(*codes.shape[:2], 2, -1).sum(3)
    records[..., 8] = base
    for word, sums in ((9, total), (15, halves[..., 1])):
        records[..., word] = (sums * scales).astype(np.float32).view(np.int32)
    records[..., 10:13] = base[..., None] - total[..., None] * [8, 16, 128]
    records[..., 13:15] = base[..., None] - halves * 32
    return np.ascontiguousarray(records.swapaxes(0, 1))


def product(kernel, panel, codes, scales):
    """Run a panel's kernel on those rows."""
    records, tile = records_of(codes, scales), np.empty((len(codes), 32), np.float32)
    kernel.ctypes(
        panel.ctypes.data, codes[0].size, records.ctypes.data, len(tile), tile.ctypes.data
    )
    return tile


def assert_close(found, rows, weights):
    """float32 loses a share of the terms' sizes, however small their sum is."""
    error = np.abs(found - rows.astype(np.float64) @ weights.T)
    np.testing.assert_array_less(error, 2e-6 * (np.abs(rows) @ np.abs(weights.T) + 1))


def assert_product_is_right(kernel, panel, weights):
    """Check a batch against float64, and each of its rows alone against it."""
    codes, scales = random_rows(weights, 11)
    together = product(kernel, panel, codes, scales)
    assert_close(together, (codes * scales[..., None]).reshape(len(codes), -1), weights)
    for row in range(len(codes)):
        alone = product(kernel, panel, codes[row : row + 1], scales[row : row + 1])
        np.testing.assert_array_equal(alone[0], together[row])
