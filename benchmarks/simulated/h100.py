"""How long an H100 takes for one pass and its draw, with a model of Llama 3 8B's shape."""

import numpy as np

# `benchmarks.gpu` measured these for a step with one new token in each row, as
# docs/performance-gpu.md lists them. The last continues the slope of the two before it.
_ROWS, _STEP_MS = (1, 32, 128, 1024), (6.83, 8.98, 14.74, 68.5)
# It measured this rate for a large copy too.
_BYTES_PER_SECOND = 2.44e12
# This one is assumed: 60% of the data sheet's rate in bfloat16.
_FLOPS = 600e12
_LAYER_WEIGHTS, _HEAD_WEIGHTS = 6.98e9, 0.525e9


def measured_seconds(tokens: int, rows: int) -> float:
    """The measured step for the rows, and the layers' arithmetic for each further token."""
    step = float(np.interp(rows, _ROWS, _STEP_MS)) / 1000
    return step + (tokens - rows) * 2 * _LAYER_WEIGHTS / _FLOPS


def ideal_seconds(tokens: int, rows: int) -> float:
    """The longer of reading the weights and multiplying by them, with all else free.

    A measured step includes the host's time of that day. This leaves the host less to hide behind.
    """
    reading = 2 * (_LAYER_WEIGHTS + _HEAD_WEIGHTS) / _BYTES_PER_SECOND
    return max(reading, 2 * (tokens * _LAYER_WEIGHTS + rows * _HEAD_WEIGHTS) / _FLOPS)


DEVICES = {"measured": measured_seconds, "ideal": ideal_seconds}
