"""The hooks that a plugin may implement.

A plugin names its module in the `tokenrail` entry-point group.
"""

import inspect
from collections.abc import Callable
from typing import Any

import pluggy

hookimpl = pluggy.HookimplMarker("tokenrail")

# Takes a name, and what it stands for. A class or a function may be given as its import path,
# which is imported when the name is first used.
Register = Callable[[str, Any], None]


class ImportPath(str):
    """`module:name`, for a hook that takes a plain string as it stands."""

    __slots__ = ()


def call_with_accepted(function: Callable[..., Any], argument: Any, /, **options: Any) -> Any:
    """Call a plugin's function, with those of the `options` that it has parameters for."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        options = {name: value for name, value in options.items() if name in parameters}
    return function(argument, **options)


def register_tokenizers(register: Register) -> None:
    """Register classes with `from_pretrained`, each under an alias.

    An alias also serves the `model_type` of that name.
    """


def register_grammar_backends(register: Register) -> None:
    """Register classes that compute masks."""


def register_models(register: Register) -> None:
    """Register classes that answer queries, each under the name of its kind."""


def register_readers(register: Register) -> None:
    """Register functions that read a file, each under a suffix such as ".csv"."""


def register_formats(register: Register) -> None:
    """Register values of JSON Schema's `format`, each with the regex that its strings match."""
