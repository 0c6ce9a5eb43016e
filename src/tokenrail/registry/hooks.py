"""The hooks that a plugin may implement. It names its module in the `tokenrail` entry-point
group."""

from collections.abc import Callable

import pluggy

hookspec = pluggy.HookspecMarker("tokenrail")
hookimpl = pluggy.HookimplMarker("tokenrail")

# Takes an alias, and a class or its import path. A path is imported when the alias is first used.
Register = Callable[[str, type | str], None]


@hookspec
def register_tokenizers(register: Register) -> None:
    """Register classes with `from_pretrained`. An alias also serves the `model_type` of that
    name."""


@hookspec
def register_grammar_backends(register: Register) -> None:
    """Register classes that compute masks."""
