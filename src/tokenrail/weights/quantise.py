"""Round float weights to 8 or 4 bits, in blocks of 32."""

import numpy as np

from tokenrail.kernels.cpu.formats import BLOCK, PANEL, STEPS, Fields

_REFINEMENTS = 2


def quantise(weights: np.ndarray, kind: str, out: Fields) -> None:
    """Round `[columns, inputs]` of weights to Q8_0 or Q4_1, into as many panels."""
    panels = weights.reshape(len(weights) // PANEL, PANEL, -1, BLOCK)
    blocks = np.ascontiguousarray(panels.transpose(0, 2, 3, 1))
    out.header[:], codes = _eight_bits(blocks) if kind == "Q8_0" else _four_bits(blocks)
    steps = codes.astype(np.uint8).reshape(*blocks.shape[:2], 1, STEPS, 4, PANEL)
    words = steps[..., 0, :].astype(np.uint32)
    for byte in range(1, 4):
        words |= np.left_shift(steps[..., byte, :], 8 * byte, dtype=np.uint32)
    out.lines[:] = words if kind == "Q8_0" else words[..., :4, :] | words[..., 4:, :] << 4


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values != 0)


def _as_stored(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32)


def _eight_bits(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = _as_stored(np.abs(blocks).max(2, keepdims=True) / 127)
    return scale.astype(np.float16), np.rint(blocks * _inverse(scale)).clip(-127, 127) + 128


def _four_bits(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round blocks to 4 bits: over their whole range at first, and then by least squares."""

    def codes_for(scale: np.ndarray, lowest: np.ndarray) -> np.ndarray:
        codes = (blocks - lowest) * _inverse(scale)
        return np.clip(np.rint(codes, out=codes), 0, 15, out=codes)

    lowest, mean = blocks.min(2, keepdims=True), blocks.mean(2, keepdims=True)
    scale = (blocks.max(2, keepdims=True) - lowest) / 15
    for _ in range(_REFINEMENTS):
        codes = codes_for(scale, lowest)
        middle = codes.mean(2, keepdims=True)
        codes -= middle
        spread = (codes * codes).sum(2, keepdims=True)
        scale = (codes * blocks).sum(2, keepdims=True) * _inverse(spread)
        lowest = mean - scale * middle
    scale, lowest = _as_stored(scale), _as_stored(lowest)
    return np.concatenate([scale, -lowest], 2).astype(np.float16), codes_for(scale, lowest)
