"""A pytest plugin that spares Triton's interpreter two kinds of work that have no effect."""

import dataclasses

from triton.runtime import interpreter

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched_modules = set()


def _patch_once(function):
    """Triton patches its whole language again for each call of a function such as `tl.sum`."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return _patch_language(function)
    return None


def _launch_afresh(*arguments, **options):
    _patched_modules.clear()
    return _launch(*arguments, **options)


def pytest_configure():
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
    # It redoes each integer operation in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
