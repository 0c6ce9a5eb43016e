"""A view of a model that shares its weights and hooks, but has its own mode and attention.

Each module of a view is the twin of one of the model's. Changing a twin leaves the model as it is.
"""

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tokenrail.errors import Unsuited

# It also ends the search in a function that refers to itself.
_DEEPEST_WRAPPER = 8


def view_of(model: Any, attention: str) -> Any:
    configs: dict[int, Any] = {}

    def twin_config(config: Any) -> Any:
        if id(config) not in configs:
            copied = configs[id(config)] = copy.copy(config)
            copied._attn_implementation_internal = attention
            for name in getattr(config, "sub_configs", ()):
                if (inner := getattr(config, name, None)) is not None:
                    vars(copied)[name] = twin_config(inner)
        return configs[id(config)]

    def twin_tree(module: torch.nn.Module) -> torch.nn.Module:
        twin = twin_of(module)
        state = vars(twin)
        for name, child in module._modules.items():
            state["_modules"][name] = None if child is None else twin_tree(child)
        if hasattr(state.get("config"), "_attn_implementation"):
            state["config"] = twin_config(state["config"])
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
    override(twin, "forward", _copy_of(stock, stock.__globals__ | functions, stock.__closure__))


def _adopt_forward(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Give the twin a `forward` that someone has put on the module, redirected to the twin."""
    state = vars(twin)
    if autocast := autocast_of(module):
        # accelerate's mixed precision. Its wrapper is made again around the forward that it hid.
        state["forward"] = state.pop("_original_forward")
    for name in state.keys() & {"forward", "_old_forward"}:
        theirs, state[name] = state[name], _redirected(state[name], module, weakref.ref(twin))
        if state[name] is theirs and module._modules:
            raise Unsuited(f"the forward of its {type(module).__name__} has been replaced")
    if autocast:
        # A CUDA graph must not keep the address of a cast that is cached for one call only.
        state["forward"] = torch.autocast(*autocast, cache_enabled=False)(state["forward"])


def _redirected(value: Any, module: torch.nn.Module, twin: weakref.ref, depth: int = 0) -> Any:
    """Make a copy that calls the twin wherever `value` calls the module, or return `value`.

    A wrapper, such as TRL's, usually holds the forward that it wraps in its closure.
    """
    if depth > _DEEPEST_WRAPPER:
        return value
    if isinstance(value, types.MethodType) and value.__self__ is module:
        value = functools.partial(value.__func__, module)
    if isinstance(value, functools.partial) and len(value.args) == 1 and value.args[0] is module:
        function, fixed = _redirected(value.func, module, twin, depth + 1), value.keywords
        return lambda *arguments, **options: function(twin(), *arguments, **fixed | options)
    if not isinstance(value, types.FunctionType):
        return value
    cells, has_changed = list(value.__closure__ or ()), False
    for index, cell in enumerate(cells):
        # A cell is empty if its variable was never set.
        with contextlib.suppress(ValueError):
            contents = _redirected(cell.cell_contents, module, twin, depth + 1)
            if contents is not cell.cell_contents:
                cells[index], has_changed = types.CellType(contents), True
    return _copy_of(value, value.__globals__, tuple(cells)) if has_changed else value


def _copy_of(function: Any, names: dict[str, Any], closure: Any) -> types.FunctionType:
    copied = types.FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def autocast_of(module: torch.nn.Module) -> tuple[str, torch.dtype] | None:
    """The device type and the dtype of the autocast in which accelerate has wrapped it, if any."""
    layer = vars(module).get("forward") if "_original_forward" in vars(module) else None
    while layer is not None:
        for cell in getattr(layer, "__closure__", None) or ():
            if isinstance(context := cell.cell_contents, torch.autocast):
                return context.device, context.fast_dtype
        layer = getattr(layer, "__wrapped__", None)
    return None
