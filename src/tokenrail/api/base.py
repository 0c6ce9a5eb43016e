"""What `LLM` and `AsyncLLM` have in common: how they are made, and their arguments' types."""

import os
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

from tokenrail.api.service import Service
from tokenrail.config import read_config
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.backend import BackendType
from tokenrail.types.constraints import Constraint
from tokenrail.types.messages import Function, Message
from tokenrail.types.results import T


class PillowImage(Protocol):
    """An image of Pillow's, which need not be installed."""

    def getbands(self) -> tuple[str, ...]: ...


# A text, the path of a document or an image, or an image.
Extractable: TypeAlias = str | Path | PillowImage
# A text, or token ids.
RawPrompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Message]
# What may stand for a constraint. With `Any` in the union, a type checker would infer no `T`.
ConstraintLike: TypeAlias = (
    type[T]
    | Constraint
    | Mapping[str, Any]
    | Sequence[Any]
    | os.PathLike[str]
    | Function
    | types.UnionType
    | typing._SpecialForm
    | None
)
# Pairs of a text and its record.
Examples: TypeAlias = Iterable[tuple[str | os.PathLike[str], object]] | Mapping[str, object]


class BaseLLM:
    """What `LLM` and `AsyncLLM` share: their arguments, and the model that these load."""

    def __init__(
        self,
        model: Any,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        tokenizer: Any = None,
        custom_tokenizer: str | None = None,
        backend: str | None = None,
        grammar_backend: str = "auto",
        dtype: Any = None,
        max_batch_size: int | None = None,
        max_seq_len: int | None = None,
        speculative: Any = None,
        jump_forward: bool = True,
        trust_remote_code: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        quantization: str | None = None,
        progress: bool | None = None,
    ) -> None:
        self._service = Service(**{key: value for key, value in locals().items() if key != "self"})
        self._model = self._service.model
        # A model that is not in this process has None for these two.
        self.tokenizer: Tokenizer = getattr(self._model, "tokenizer", None)  # type: ignore[assignment]
        self.backend: BackendType = getattr(self._model, "backend", None)  # type: ignore[assignment]

    @classmethod
    def from_config(cls, path_or_mapping: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Make one from a YAML or JSON file, or a mapping, whose keys are the arguments above."""
        settings = read_config(path_or_mapping)
        return cls(settings.pop("model", None), **settings)

    @property
    def _engine(self) -> Any:
        """The engine of a local model, for tests and benchmarks."""
        return self._service.local_model("The engine").engine

    def _wants_progress(self, of_call: bool | None) -> bool | None:
        return self._service.config.progress if of_call is None else of_call
