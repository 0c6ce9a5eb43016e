"""A view of a model that shares its weights and hooks, but has its own mode and attention.

Each module of a view is the twin of one of the model's. Changing a twin leaves the model as it is.
"""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tokenrail.runner.base import Unsuited


def view_of(model: Any, attention: str) -> Any:
    configs: dict[int, Any] = {}

    def own_config(config: Any) -> Any:
        if id(config) not in configs:
            own = configs[id(config)] = copy.copy(config)
            own._attn_implementation_internal = attention
            for name in getattr(config, "sub_configs", ()):
                if (inner := getattr(config, name, None)) is not None:
                    vars(own)[name] = own_config(inner)
        return configs[id(config)]

    def twin_tree(module: torch.nn.Module) -> torch.nn.Module:
        twin = twin_of(module)
        state = vars(twin)
        for name, child in module._modules.items():
            state["_modules"][name] = None if child is None else twin_tree(child)
        if hasattr(state.get("config"), "_attn_implementation"):
            state["config"] = own_config(state["config"])
        if "forward" in state:
            _adopt_forward(module, twin)
        return twin

    return twin_tree(model)


def twin_of(module: torch.nn.Module) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=False, _modules=dict(module._modules))
    # A compiled call would run the model's own module.
    vars(twin).pop("_compiled_call_impl", None)
    return twin


def override(twin: torch.nn.Module, name: str, method: Callable[..., Any]) -> None:
    """Give a twin a method of its own. It holds the twin weakly, or weights would outlive it."""
    reference = weakref.ref(twin)
    vars(twin)[name] = lambda *arguments, **options: method(reference(), *arguments, **options)


def stock_forward(twin: torch.nn.Module) -> Any:
    """The function that its class runs, without its decorators."""
    return inspect.unwrap(type(twin).forward)


def replace_functions(twin: torch.nn.Module, **functions: Callable[..., Any]) -> None:
    """Make a twin's `forward` call these in place of its Python module's own functions."""
    stock = stock_forward(twin)
    names = stock.__globals__ | functions
    own = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    own.__kwdefaults__ = stock.__kwdefaults__
    override(twin, "forward", own)


def _adopt_forward(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Someone has replaced the module's `forward`, with one that knows nothing of the twin."""
    state = vars(twin)
    if autocast := autocast_of(module):
        # accelerate's mixed precision. Its wrapper is made again around the forward that it hid.
        state["forward"] = state.pop("_original_forward")
    for name in state.keys() & {"forward", "_old_forward"}:
        method = state[name]
        if isinstance(method, types.MethodType) and method.__self__ is module:
            function = method.__func__
        elif isinstance(method, functools.partial) and method.args == (module,):
            function = method.func
        else:
            raise Unsuited(f"the forward of its {type(module).__name__} has been replaced")
        if autocast and name == "forward":
            # A CUDA graph must not keep the address of a cast that is cached for one call only.
            function = torch.autocast(*autocast, cache_enabled=False)(function)
        override(twin, name, function)


def autocast_of(module: torch.nn.Module) -> tuple[str, torch.dtype] | None:
    """The device type and the dtype of the autocast in which accelerate has wrapped it, if any."""
    layer = vars(module).get("forward") if "_original_forward" in vars(module) else None
    while layer is not None:
        for cell in getattr(layer, "__closure__", None) or ():
            if isinstance(context := cell.cell_contents, torch.autocast):
                return context.device, context.fast_dtype
        layer = getattr(layer, "__wrapped__", None)
    return None
