"""A pytest plugin that spares Triton's interpreter work that has no effect, or that it repeats."""

import dataclasses
import functools
import operator

import triton.language as tl
from triton.runtime import interpreter

from tests.frames import with_room_for_calls

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_init_block, _init_tensor = tl.block_type.__init__, tl.tensor.__init__
_numpy_type = interpreter._get_np_dtype
_numpy_scalar_type = functools.cache(_numpy_type)
_patched_modules, _blocks, _tensors = set(), {}, {}


def _patch_once(function):
    """Triton patches its whole language again for each call of a function such as `tl.sum`."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return _patch_language(function)
    return None


@with_room_for_calls
def _launch_afresh(*arguments, **options):
    _patched_modules.clear()
    return _launch(*arguments, **options)


def _init_like_block(block, element_ty, shape):
    """Each operation builds and checks its result's type anew, and there are only a few."""
    key = element_ty.name, *map(operator.index, shape)
    if key not in _blocks:
        _init_block(block, element_ty, shape)
        _blocks[key] = dict(vars(block))
    vars(block).update(_blocks[key], element_ty=element_ty)


def _init_like_tensor(tensor, handle, type):
    """The same for a tensor's shape."""
    if type.name not in _tensors:
        _init_tensor(tensor, None, type)
        _tensors[type.name] = dict(vars(tensor))
    vars(tensor).update(_tensors[type.name], handle=handle, type=type, dtype=type.scalar)


def _known_numpy_type(type):
    """Triton builds its whole table of types for each look-up."""
    return _numpy_type(type) if type.scalar.is_ptr() else _numpy_scalar_type(type.scalar)


def pytest_configure():
    tl.block_type.__init__, tl.tensor.__init__ = _init_like_block, _init_like_tensor
    interpreter._get_np_dtype = _known_numpy_type
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
    # It redoes each integer operation in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
