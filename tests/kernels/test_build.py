"""Every Triton kernel builds for three generations of GPU, with all its values in registers."""

import importlib

import numpy as np
import pytest
import torch

from tests.kernels.launches import MODULES, build, recorded_launches, resources
from tokenrail.kernels.attention import Scoring, Span, Spans
from tokenrail.kernels.cuda import tiles
from tokenrail.kernels.options import GREEDY

triton = pytest.importorskip("triton")

# A block's shared memory on an A10 or an L4, the smallest of these generations.
MOST_SHARED_BYTES = 99 * 1024


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(heads, key_heads, key_size, value_size, dtype=torch.bfloat16, **scoring):
    from tokenrail.kernels.cuda.attention import PagedAttention

    layout, plan = tiles.plan(Spans.of([Span(np.zeros(9000, np.int32), 32)] * 2), for_graph=True)
    assert layout.shared and layout.wide and layout.narrow
    attention = PagedAttention(layout, torch.from_numpy(plan).to("meta"))
    caches = [empty(64, key_heads, size, dtype=dtype) for size in (key_size, value_size)]
    attention.store(caches, empty(64, dtype=torch.int64), caches)
    attention.attend(empty(64, heads, key_size, dtype=dtype), *caches, Scoring(0.1, **scoring))


def llama_3():
    from tokenrail.kernels.cuda import layers, sampler

    attend(32, 8, 128, 128)
    layers.norm(empty(4, 4096), empty(4096), 1e-5, 0.0)
    layers.rotary(empty(1, 32, 4, 128), empty(1, 8, 4, 128), empty(1, 4, 128), empty(1, 4, 128))
    layers.gated(empty(4, 14336), empty(4, 14336), "silu")
    logits, bitmask = empty(4, 128_256), empty(4, 4008, dtype=torch.int32)
    sampler.sample_with_masses(logits, bitmask, GREEDY)
    sampler.sample(logits, bitmask, GREEDY)
    sampler.apply_bitmask(logits, bitmask)


MODELS = {
    "Llama 3": llama_3,
    "Gemma 2": lambda: attend(16, 8, 256, 256, cap=50.0, window=4096),
    "gpt-oss": lambda: attend(64, 8, 64, 64, sinks=empty(64), window=128),
    "GLM-5": lambda: attend(64, 1, 576, 512),
    "SmolLM2 in float32": lambda: attend(9, 3, 64, 64, torch.float32),
}


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("model", MODELS)
def test_no_kernel_spills(model, capability):
    with recorded_launches([]) as launches:
        MODELS[model]()
    assert launches
    for launch in launches:
        compiled = build(launch, capability)
        assert f"sm_{capability}" in compiled.asm["ptx"]
        assert resources(compiled)["STACK"] == 0, (launch.kernel, launch.constants)
        assert capability > 80 or compiled.metadata.shared <= MOST_SHARED_BYTES


def test_no_kernel_is_left_out():
    modules = [importlib.import_module(name) for name in MODULES]
    with recorded_launches([]) as launches:
        llama_3()
    names = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {launch.kernel.fn.__name__ for launch in launches} == names
