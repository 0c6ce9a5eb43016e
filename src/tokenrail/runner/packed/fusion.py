"""Put one kernel in place of each norm, RoPE and gated activation of a view.

A step is known by what it computes: its stock code runs on a few made-up numbers, on the CPU, and
must give what the kernel's reference gives.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tokenrail.kernels.cuda import checks, layers
from tokenrail.runner.stock.view import override, replace_functions, stock_forward, twin_of

_ROTARY = "apply_rotary_pos_emb"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def fuse(view: Any) -> None:
    for module in view.modules():
        if "forward" in vars(module):
            continue
        if module._modules.keys() & {"gate_proj", "gate_up_proj"}:
            _fuse_gate(module)
        elif not module._modules and module._parameters.keys() == {"weight"}:
            _fuse_norm(module)
        elif _ROTARY in getattr(getattr(stock_forward(module), "__code__", None), "co_names", ()):
            stock = stock_forward(module).__globals__[_ROTARY]
            replace_functions(module, **{_ROTARY: functools.partial(_rotary, stock)})


def _numbers(*shape: int) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float32, device="cpu") ** 2 + 1).sin().view(shape)


def _gives(stock: Callable[[], Any], expected: Any) -> bool:
    try:
        with torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(stock(), expected, rtol=1e-5, atol=1e-5)
    except Exception:
        return False
    return True


def _fuse_norm(module: Any) -> None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(epsilon, float) or getattr(module.weight, "ndim", 0) != 1:
        return
    stand_in, weight = twin_of(module), _numbers(len(module.weight))
    stand_in._parameters = {"weight": weight}
    # The second row is so small that epsilon matters.
    hidden = (_numbers(1, 2, len(weight)) + 0.5) * weight.new_tensor([[1], [epsilon**0.5]])
    for offset in (0.0, 1.0):
        if _gives(
            lambda: stand_in.forward(hidden), layers.plain_norm(hidden, weight, epsilon, offset)
        ):
            override(module, "forward", functools.partial(_norm, epsilon, offset))


def _norm(epsilon: float, offset: float, module: Any, *arguments: Any, **options: Any) -> Any:
    if len(arguments) == 1 and not options:
        hidden, weight = arguments[0], module.weight
        fits = hidden.dtype == weight.dtype in _DTYPES and hidden.shape[-1] == len(weight)
        if fits and checks.norm_works(hidden.device, hidden.dtype, len(weight)):
            return layers.norm(hidden, weight, epsilon, offset)
    return type(module).forward(module, *arguments, **options)


def _fuse_gate(module: Any) -> None:
    hidden, stand_in = 3 * _numbers(1, 4, 8), twin_of(module)
    stand_in._modules |= {
        "gate_proj": lambda x: x + 1,
        "up_proj": lambda x: x - 1,
        "gate_up_proj": lambda x: torch.cat([x + 1, x - 1], -1),
        "down_proj": lambda x: x * x,
    }
    for activation in layers.ACTIVATIONS:
        expected = layers.plain_gated(hidden + 1, hidden - 1, activation) ** 2
        if _gives(lambda: stand_in.forward(hidden), expected):
            override(module, "forward", functools.partial(_gate, activation))


def _gate(activation: str, module: Any, hidden: torch.Tensor) -> torch.Tensor:
    if "gate_up_proj" in module._modules:
        gate, up = module.gate_up_proj(hidden).chunk(2, -1)
    else:
        gate, up = module.gate_proj(hidden), module.up_proj(hidden)
    works = gate.dtype == up.dtype in _DTYPES and checks.gate_works(
        gate.device, gate.dtype, gate.shape[-1], activation
    )
    if not works:
        return type(module).forward(module, hidden)
    return module.down_proj(layers.gated(gate, up, activation))


@functools.cache
def _rotates_halves(stock: Callable[..., Any], size: int, rotary_dim: int) -> bool:
    given = _numbers(1, 2, 3, size), _numbers(1, 1, 3, size), *_numbers(2, 1, 3, rotary_dim)
    return (
        rotary_dim % 2 == 0
        and rotary_dim <= size
        and _gives(lambda: stock(*given), layers.plain_rotary(*given))
    )


def _rotary(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if len(arguments) == 4 and not options and _is_usual(*arguments):
        query, key, cos, _ = arguments
        heads, sizes = (query.shape[1], key.shape[1]), (query.shape[3], cos.shape[2])
        if _rotates_halves(stock, *sizes) and checks.rotary_works(
            query.device, query.dtype, heads, *sizes
        ):
            return layers.rotary(*arguments)
    return stock(*arguments, **options)


def _is_usual(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    return (
        all(
            isinstance(each, torch.Tensor) and each.dtype in _DTYPES
            for each in (query, key, cos, sin)
        )
        and (query.ndim, cos.ndim) == (4, 3)
        and (query.dtype, query.shape[2:]) == (key.dtype, key.shape[2:])
        and cos.shape == sin.shape
        and cos.shape[:2] == (1, query.shape[2]) == (len(query), key.shape[2])
    )
