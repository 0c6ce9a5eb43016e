"""A tokenizer of transformers, behind tokenrail's interface."""

import functools
import os
from collections.abc import Iterable
from typing import Any, Self

from tokenrail.checkpoint.checkpoint import Checkpoint, as_ids
from tokenrail.errors import TokenizerError
from tokenrail.tokenizer import gguf_vocabulary
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.token_bytes import read_token_bytes
from tokenrail.types.messages import Message

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_LONG_TEXT = 4096


def _ids(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=add_special_tokens).ids
    # Only a batch lets other threads run meanwhile.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _backend_and_config(checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]]:
    import tokenizers

    if checkpoint.gguf:
        return gguf_vocabulary.read_tokenizer(checkpoint.gguf)
    file = checkpoint.require("tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:
        raise TokenizerError(f"{file} is corrupt: {error}. Download it again.") from None
    return backend, checkpoint.read_json("tokenizer_config.json")


class PretrainedTokenizer(Tokenizer):
    """The base for a family whose vocabulary is a `tokenizer.json`."""

    def __init__(self, wrapped: Any, renderer: Any = None) -> None:
        """Wrap a tokenizer of transformers. `renderer` may have another `apply_chat_template`."""
        self._wrapped = wrapped
        self._renderer = renderer if hasattr(renderer, "apply_chat_template") else wrapped
        self._backend = getattr(wrapped, "backend_tokenizer", None)
        added = {added.content: token for token, added in wrapped.added_tokens_decoder.items()}
        self.chat_template = wrapped.chat_template
        self._response_template = getattr(wrapped, "response_template", None)
        super().__init__(read_token_bytes(wrapped), as_ids(wrapped.eos_token_id), added)
        # A class with a method of its own knows better than its back end.
        if not type(wrapped).encode.__module__.startswith("transformers.tokenization_"):
            self._backend = None

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], *, revision: str | None = None, **options: Any
    ) -> Self:
        """Read `tokenizer.json` as it stands, whatever class the config names; or a GGUF file."""
        import transformers

        checkpoint = Checkpoint.configured(path, {"revision": revision, **options})
        backend, config = _backend_and_config(checkpoint)
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []

        def known(token: Any) -> str | None:
            name = token.get("content") if isinstance(token, dict) else token
            return name if isinstance(name, str) and backend.token_to_id(name) is not None else None

        wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            extra_special_tokens=list(
                filter(None, map(known, extra.values() if isinstance(extra, dict) else extra))
            ),
            **{key: name for key in _NAMED_TOKENS if (name := known(config.get(key)))},
        )
        templates = checkpoint.chat_templates() or config.get("chat_template")
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        is_single = isinstance(templates, dict) and list(templates) == ["default"]
        wrapped.chat_template = templates["default"] if templates and is_single else templates
        wrapped.name_or_path = checkpoint.name
        wrapped.response_template = config.get("response_template")
        tokenizer = cls(wrapped)
        if checkpoint.gguf:
            # As in llama.cpp, the file's `add_bos_token` holds for a chat too.
            tokenizer._chat_start = backend.encode("").ids
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        backend = self._backend
        # transformers leaves the padding and truncation of its last call on the back end.
        if backend is None or backend.truncation or backend.padding:
            return self._wrapped.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return _ids(backend, text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        if self._plain_backend is None:
            return self._wrapped.encode(text, add_special_tokens=False, split_special_tokens=True)
        return _ids(self._plain_backend, text, False)

    @functools.cached_property
    def _plain_backend(self) -> Any:
        import tokenizers

        backend = getattr(self._wrapped, "backend_tokenizer", None)
        if backend is None:
            return None
        plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        return plain

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [token for token in map(int, token_ids) if 0 <= token < len(self)]
        return self._wrapped.decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False)

    @property
    def has_chat_template(self) -> bool:
        is_overridden = not self._renderer.apply_chat_template.__module__.startswith(
            "transformers."
        )
        return super().has_chat_template or is_overridden

    def _render_template(self, conversation: list[Message], **options: Any) -> str:
        return self._renderer.apply_chat_template(conversation, tokenize=False, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._wrapped.name_or_path!r})"
