"""Packed weights and their kernels, against the gguf package's own dequantisation."""

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from tests.weights.gguf_files import decoded, encoded
from tokenrail.kernels.cpu import dots, integer_panel
from tokenrail.kernels.cpu.formats import BLOCK, FORMATS, PANEL
from tokenrail.weights.packing import kinds_for, pack
from tokenrail.weights.stored import Stored, in_memory

INPUTS = 512
CHANCE = np.random.default_rng(0)
WEIGHTS = CHANCE.normal(0, 0.1, (70, INPUTS)).astype(np.float32)
ROWS = np.arange(len(WEIGHTS))


def stored_as(kind, weights=WEIGHTS):
    data = encoded(weights, kind).view(np.uint8)
    return Stored(kind, weights.shape, lambda start, stop: data[start:stop]), decoded(data, kind)


def packed(tensor, wanted=None):
    return pack([tensor], kinds_for([tensor], wanted))[0]


@pytest.mark.parametrize("kind", [*FORMATS, "F32", "F16", "BF16"])
def test_a_format_is_kept_as_it_is(kind):
    tensor, expected = stored_as(kind)
    panels = packed(tensor)
    assert panels.kind == kind
    np.testing.assert_array_equal(panels.rows(ROWS[::-1]), expected[::-1])
    # Six-bit multipliers take a byte each.
    assert panels.data.nbytes / 96 <= 1.03 * tensor.read(0, 1).nbytes


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "TQ2_0", "MXFP4"])
def test_another_format_is_converted_to_eight_bits(kind):
    tensor, expected = stored_as(kind)
    panels = packed(tensor)
    assert panels.kind == "Q8_0"
    np.testing.assert_allclose(panels.rows(ROWS), expected, atol=np.abs(expected).max() / 250)


def test_float32_that_bfloat16_holds_takes_half_the_room():
    weights = torch.tensor(WEIGHTS).bfloat16().float()
    panels = packed(in_memory(weights))
    assert panels.kind == "BF16"
    np.testing.assert_array_equal(panels.rows(ROWS), weights)


@pytest.mark.parametrize(("kind", "share"), [("Q8_0", 1.01), ("Q4_1", 0.97)])
def test_quantising_is_as_close_as_the_gguf_packages(kind, share):
    weights = WEIGHTS.copy()
    weights[3], weights[4] = 0, 0.25
    found = packed(in_memory(torch.tensor(weights)), kind).rows(ROWS)
    theirs = decoded(encoded(weights, kind), kind)
    assert np.linalg.norm(found - weights) <= share * np.linalg.norm(theirs - weights)


def records_of(codes, scales):
    """What `round_block` writes for `[rows, blocks, BLOCK]` codes, worked out from its contract."""
    records = np.zeros((*codes.shape[:2], 16), np.int32)
    records[..., :8] = codes.astype(np.int8).view(np.int32)
    base = (1.5 * 2**23 * scales).astype(np.float32).view(np.int32)
    total, halves = codes.sum(2), codes.reshape(*codes.shape[:2], 2, -1).sum(3)
    records[..., 8], records[..., 9] = base, (total * scales).astype(np.float32).view(np.int32)
    records[..., 10:13] = base[..., None] - total[..., None] * [8, 16, 128]
    records[..., 13:15] = base[..., None] - halves * 32
    return np.ascontiguousarray(records.swapaxes(0, 1))


def compiled(form, dot, triple, cpu, features):
    """A module with the kernel, and the machine that it is for."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 5), "panel")
    builder = ir.IRBuilder(function.append_basic_block())
    integer_panel.emit_panel(form, dot, builder, *function.args)
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=2)
    return binding.parse_assembly(str(module)), machine


@pytest.mark.parametrize("dot", dots.AVAILABLE, ids=lambda dot: dot.name)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_kernel_that_this_processor_can_run(kind, dot):
    tensor, weights = stored_as(kind, WEIGHTS[:PANEL])
    panels, kernel = packed(tensor), integer_panel.kernel_for(FORMATS[kind], dot).ctypes
    codes = CHANCE.integers(-127, 128, (11, INPUTS // BLOCK, BLOCK))
    # These make the largest sums that 16 bits must hold.
    codes[0], codes[1] = 127, np.where(weights[0] < 0, -127, 127).reshape(-1, BLOCK)
    scales = 2.0 ** CHANCE.integers(-9, -5, codes.shape[:2])

    def product(rows):
        records = records_of(codes[rows], scales[rows])
        tile = np.empty((records.shape[1], PANEL), np.float32)
        kernel(panels.data.ctypes.data, INPUTS, records.ctypes.data, len(tile), tile.ctypes.data)
        return tile

    together = product(slice(None))
    expected = (codes * scales[..., None]).reshape(-1, INPUTS) @ weights.T
    np.testing.assert_allclose(together, expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(product(slice(2, 3)), together[2:3])


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "instruction"),
    [
        ("avx512_vnni", "x86_64-linux-gnu", "cascadelake", "vpdpbusd"),
        ("avx_vnni", "x86_64-linux-gnu", "alderlake", "vpdpbusd"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vpmaddubsw"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vpmaddubsw"),
        ("arm", "aarch64-linux-gnu", "neoverse-n1", "sdot"),
        ("portable", "aarch64-linux-gnu", "cortex-a72", "mla"),
    ],
)
def test_each_kernel_compiles_for_its_processor(name, triple, cpu, instruction):
    (dot,) = (each for each in dots.DOTS if each.name == name)
    for form in FORMATS.values():
        module, machine = compiled(form, dot, triple, cpu, "")
        assert instruction in machine.emit_assembly(module)
