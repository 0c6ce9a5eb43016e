"""The small kernels against the transformers code that they replace."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from tests.support import KERNEL_DEVICE, runs_kernels

layers = pytest.importorskip("tokenrail.kernels.cuda.layers")

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def numbers(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(KERNEL_DEVICE, request.param)


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float(), expected, rtol=tolerance, atol=tolerance)


@runs_kernels
@pytest.mark.parametrize("size", [24, 128, 5120])
@pytest.mark.parametrize(("kind", "offset"), [(LlamaRMSNorm, 0.0), (GemmaRMSNorm, 1.0)])
def test_the_norm(numbers, size, kind, offset):
    hidden, weight, stock = numbers(1, 11, 2, size + 8)[..., :size], numbers(size), kind(size, 0.1)
    stock.weight.data = weight.float()
    assert_close(layers.norm(hidden, weight, 0.1, offset), stock(hidden.float()))


@runs_kernels
@pytest.mark.parametrize(("size", "turned"), [(128, 128), (96, 96), (80, 32), (64, 6)])
def test_the_rotation(numbers, size, turned):
    query, key = numbers(1, 5, 23, size).transpose(1, 2).split([20, 3], 1)
    given = query, key, numbers(1, 5, turned), numbers(1, 5, turned)
    expected = apply_rotary_pos_emb(*(each.float() for each in given))
    assert_close(torch.cat(layers.rotary(*given), 1), torch.cat(expected, 1))


@runs_kernels
@pytest.mark.parametrize(("ours", "theirs"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
@pytest.mark.parametrize("is_one_tensor", [False, True])
def test_the_gated_activation(numbers, ours, theirs, is_one_tensor):
    gate, up = numbers(1, 3, 2 * 1500).chunk(2, -1)
    gate = gate if is_one_tensor else gate.clone()
    expected = ACT2FN[theirs](gate.float()) * up.float()
    assert_close(layers.gated(gate, up, ours), expected)
