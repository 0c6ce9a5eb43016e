"""Make a language model's output obey a regex, a JSON Schema, a list of choices or a grammar."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenrail import old_pickles  # noqa: F401
from tokenrail.chat.tags import TaggedArguments
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import (
    ConfigError,
    ConstraintError,
    RequestError,
    TokenizerError,
    TokenrailError,
)
from tokenrail.types.backend import BackendType
from tokenrail.types.constraints import Choice, Grammar, JsonSchema, Regex, StructuralTag
from tokenrail.types.query import Query
from tokenrail.types.quote import Quote
from tokenrail.types.results import FieldReport, Output, Piece, Result
from tokenrail.types.tools import ToolCall

if TYPE_CHECKING:
    from tokenrail import integrations as integrations
    from tokenrail import kernels as kernels
    from tokenrail import testing as testing
    from tokenrail.api.async_llm import AsyncLLM
    from tokenrail.api.llm import LLM
    from tokenrail.api.one_call import generate
    from tokenrail.config import SpeculativeConfig
    from tokenrail.cursor.backends import compile_constraint
    from tokenrail.models.remote.text_model import TextModel
    from tokenrail.registry.hooks import hookimpl
    from tokenrail.tokenizer.base import Tokenizer
    from tokenrail.tokenizer.loader import load_tokenizer
    from tokenrail.tokenizer.pretrained import PretrainedTokenizer
    from tokenrail.tuning.tune import tune

# Imported on first use, so that `import tokenrail` loads neither torch nor numba.
_LAZY = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "generate": "api.one_call",
    "SpeculativeConfig": "config",
    "compile_constraint": "cursor.backends",
    "TextModel": "models.remote.text_model",
    "hookimpl": "registry.hooks",
    "load_tokenizer": "tokenizer.loader",
    "Tokenizer": "tokenizer.base",
    "PretrainedTokenizer": "tokenizer.pretrained",
    "tune": "tuning.tune",
}
_PUBLIC_MODULES = ("kernels", "integrations", "testing")

__all__ = [
    "LLM",
    "AsyncLLM",
    "BackendType",
    "Choice",
    "ConfigError",
    "ConstraintError",
    "FieldReport",
    "Grammar",
    "JsonSchema",
    "Output",
    "Piece",
    "PretrainedTokenizer",
    "Query",
    "Quote",
    "Regex",
    "RequestError",
    "Result",
    "SpeculativeConfig",
    "StructuralTag",
    "TaggedArguments",
    "TextModel",
    "Tokenizer",
    "TokenizerError",
    "TokenrailError",
    "ToolCall",
    "ToolSyntax",
    "compile_constraint",
    "generate",
    "hookimpl",
    "load_tokenizer",
    "tune",
]


def _import_on_first_use(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"tokenrail.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"tokenrail.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'tokenrail' has no attribute {name!r}")


# A type checker that saw this would take any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES]
