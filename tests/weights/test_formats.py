"""Packed weights and their kernels, against the gguf package's own dequantisation."""

import tracemalloc

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from tests.weights.gguf_files import decoded, encoded
from tests.weights.panels import assert_product_is_right, random_blocks, random_rows, records_of
from tokenrail.kernels.cpu import dots, integer_panel
from tokenrail.kernels.cpu.activations import round_block
from tokenrail.kernels.cpu.formats import BLOCK, FORMATS, PANEL
from tokenrail.kernels.cpu.simd import pointer
from tokenrail.weights.packing import kinds_for, pack
from tokenrail.weights.stored import Stored, in_memory

INPUTS = 512
CHANCE = np.random.default_rng(0)
WEIGHTS = CHANCE.normal(0, 0.1, (70, INPUTS)).astype(np.float32)
ROWS = np.arange(len(WEIGHTS))


def stored(kind, data, shape):
    return Stored(kind, shape, lambda start, stop: data[start:stop])


def stored_as(kind):
    if kind in FORMATS:
        data, _ = random_blocks(kind, *WEIGHTS.shape)
    else:
        data = encoded(WEIGHTS, kind).view(np.uint8)
    return stored(kind, data, WEIGHTS.shape), decoded(data, kind)


def packed(tensor, wanted=None):
    return pack([tensor], kinds_for([tensor], wanted))[0]


@pytest.mark.parametrize("kind", [*FORMATS, "F32", "F16", "BF16"])
def test_a_format_is_kept_as_it_is(kind):
    tensor, expected = stored_as(kind)
    panels = packed(tensor)
    assert panels.kind == kind
    np.testing.assert_array_equal(panels.rows(ROWS[::-1]), expected[::-1])
    # Six-bit multipliers take a byte each.
    assert panels.data.nbytes / 96 <= 1.04 * tensor.read(0, 1).nbytes


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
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
    tensor, weights = stored_as(kind)
    kernel = integer_panel.kernel_for(FORMATS[kind], dot)
    assert_product_is_right(kernel, packed(tensor).data[0], weights[:PANEL])


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "instruction"),
    [
        ("avx512_vnni", "x86_64-linux-gnu", "cascadelake", "vpdpbusd"),
        ("avx_vnni", "x86_64-linux-gnu", "alderlake", "vpdpbusd"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vpmaddubsw"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vpmaddubsw"),
        # LLVM calls a processor that it does not know "generic".
        ("arm_i8mm", "aarch64-linux-gnu", "generic", "smmla"),
        ("arm", "aarch64-linux-gnu", "generic", "sdot"),
        ("portable", "aarch64-linux-gnu", "cortex-a72", "mla"),
    ],
)
def test_each_kernel_compiles_for_its_processor(name, triple, cpu, instruction):
    (dot,) = (each for each in dots.DOTS if each.name == name)
    for form in FORMATS.values():
        module, machine = compiled(form, dot, triple, cpu, "")
        assert instruction in machine.emit_assembly(module)


def test_every_exponent_of_mxfp4_is_kept():
    data, _ = random_blocks("MXFP4", PANEL, 8 * BLOCK)
    data.reshape(256, -1)[:, 0] = np.arange(256)
    with np.errstate(over="ignore"):
        expected = decoded(data, "MXFP4")
        found = packed(stored("MXFP4", data, expected.shape)).rows(np.arange(PANEL))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dot", dots.AVAILABLE, ids=lambda dot: dot.name)
def test_mxfp4_takes_an_odd_number_of_blocks_and_the_exponent_of_zeros(dot):
    data, _ = random_blocks("MXFP4", PANEL, 3 * BLOCK)
    data.reshape(3 * PANEL, -1)[4::5, 0] = 0
    weights = decoded(data, "MXFP4")
    panels = packed(stored("MXFP4", data, weights.shape))
    kernel = integer_panel.kernel_for(FORMATS["MXFP4"], dot)
    assert_product_is_right(kernel, panels.data[0], weights)


@numba.njit
def round_at(source, record):
    round_block(pointer(source, np.float32), pointer(record, np.int32))


def test_a_block_is_rounded_to_the_record_that_the_kernels_read():
    codes, scales = random_rows(WEIGHTS[:, :BLOCK], 8)
    blocks, records = (codes * scales[..., None]).astype(np.float32), np.zeros((8, 16), np.int32)
    for block, record in zip(blocks, records, strict=True):
        round_at(block.ctypes.data, record.ctypes.data)
    np.testing.assert_array_equal(records, records_of(codes, scales)[0])


@pytest.mark.usefixtures("two_threads")
def test_many_small_tensors_and_a_large_one_are_packed_in_little_more_than_their_size():
    data, weights = random_blocks("MXFP4", 4096, 33 * BLOCK)

    def tensor(first, count):
        shape = (count, weights.shape[1])
        return Stored("MXFP4", shape, lambda start, stop: data[first:][start:stop].copy())

    places = [(0, 4096), *((first, PANEL) for first in range(2000))]
    tensors = [tensor(*place) for place in places]
    tracemalloc.start()
    try:
        all_panels = pack(tensors, ["MXFP4"] * len(tensors))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * sum(count for _, count in places) * data.shape[1]
    assert not any(each.data.ctypes.data % 64 for each in all_panels)
    for (first, count), panels in list(zip(places, all_panels, strict=True))[::250]:
        np.testing.assert_array_equal(panels.rows(np.arange(count)), weights[first:][:count])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("failing", [0, 1, 5])
def test_a_tensor_that_cannot_be_read_fails_the_packing(failing):
    def read(start, stop):
        raise OSError("cut off")

    tensors = [stored_as("Q4_0")[0]] * 6
    tensors[failing] = tensors[failing]._replace(read=read)
    with pytest.raises(OSError, match="cut off"):
        pack(tensors, ["Q4_0"] * 6)
