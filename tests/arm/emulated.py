"""Run the kernels that this processor chooses. Usage: emulated.py CASES.npz RESULTS.npz

This runs under emulation, with numba alone.
"""

import sys
import types
from pathlib import Path

import numba
import numpy as np

# These two packages' own modules import pydantic and torch, which the kernels do not need.
for name in ("tokenrail", "tokenrail.kernels"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(Path(__file__).parents[2].joinpath("src", *name.split(".")))]

from tokenrail.kernels.cpu import dots, float_panel, integer_panel  # noqa: E402
from tokenrail.kernels.cpu.activations import round_block  # noqa: E402
from tokenrail.kernels.cpu.formats import BLOCK, FORMATS, PANEL, fields_in  # noqa: E402
from tokenrail.kernels.cpu.simd import pointer  # noqa: E402
from tokenrail.weights.gguf_blocks import copy_blocks  # noqa: E402


@numba.njit
def round_at(source, record):
    round_block(pointer(source, np.float32), pointer(record, np.int32))


def rounded(rows):
    blocks = np.ascontiguousarray(rows.reshape(len(rows), -1, BLOCK).swapaxes(0, 1))
    records = np.zeros((blocks.size // BLOCK, 16), np.int32)
    for block, record in zip(blocks.reshape(-1, BLOCK), records, strict=True):
        round_at(block.ctypes.data, record.ctypes.data)
    return records


def packed(kind, data, inputs):
    size = FORMATS[kind].panel_bytes(inputs) if kind in FORMATS else data.size
    panel = np.empty((1, size), np.uint8)
    if kind in FORMATS:
        copy_blocks(data, kind, fields_in(panel, FORMATS[kind]))
    else:
        float_panel.pack(data, kind, panel)
    return panel


def product(kind, panel, rows):
    if kind in FORMATS:
        kernel, source = integer_panel.kernel_for(FORMATS[kind], dots.AVAILABLE[0]), rounded(rows)
    else:
        kernel, source = float_panel.kernel_for(kind), rows
    tile = np.empty((len(rows), PANEL), np.float32)
    kernel.ctypes(panel.ctypes.data, rows.shape[1], source.ctypes.data, len(rows), tile.ctypes.data)
    return tile


def main(cases_path, results_path):
    cases, results = np.load(cases_path), {"available": [dot.name for dot in dots.AVAILABLE]}
    for kind in cases["kinds"].tolist():
        data, rows = cases[f"{kind} data"], cases[f"{kind} rows"]
        panel = packed(kind, data, rows.shape[1])
        results[f"{kind} together"] = product(kind, panel, rows)
        results[f"{kind} alone"] = np.concatenate([product(kind, panel, row[None]) for row in rows])
    np.savez(results_path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
