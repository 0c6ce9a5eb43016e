"""Compile a constraint with the grammar back end of a given name."""

from typing import Any

from tokenrail.cursor.compiler import CompiledConstraint, GrammarBackend, compiler_for
from tokenrail.grammar.backends.native import NativeBackend
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.registry.plugins import installed
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import as_constraint, require_no_quotes


def grammar_backend_named(name: str | None) -> tuple[str, type[GrammarBackend]]:
    # `native` is the quickest of the back ends in docs/performance-masks.md.
    if name is None or str(name).lower() == "auto":
        return "native", NativeBackend
    return str(name).lower(), installed().grammar_backends.resolve(str(name))


def compile_constraint(
    constraint: Any, tokenizer: Any, *, grammar_backend: str = "auto"
) -> CompiledConstraint:
    """A constraint made ready for `tokenizer`. Equal constraints compile once."""
    constraint = as_constraint(constraint)
    require_no_quotes(constraint)
    tokenizer = as_tokenizer(tokenizer)
    recognizer = recognizer_of(constraint.for_tokens(tokenizer.token_names))
    return compiler_for(tokenizer).compile(recognizer, *grammar_backend_named(grammar_backend))
