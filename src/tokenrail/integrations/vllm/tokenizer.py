"""A plugin's tokenizer as one of vLLM's tokenizer modes."""

import copy
import functools
import types
from typing import Any

from tokenrail.errors import ConfigError, TokenrailError
from tokenrail.registry.plugins import installed
from tokenrail.tokenizer.loader import load_tokenizer
from tokenrail.tokenizer.pretrained import PretrainedTokenizer

_LOADER = "loader_"
# It leaves the whole prompt to the tokenizer's `apply_chat_template`, whatever the family.
_RENDERER = ("vllm.renderers.deepseek_v32", "DeepseekV32Renderer")
_MODALITIES = ("image", "video", "audio")


@functools.cache
def register_alias(alias: str) -> str:
    """Register a plugin's alias as a tokenizer mode of vLLM, and return the mode."""
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry

    installed().tokenizers.resolve(str(alias))
    mode = f"tokenrail:{alias}".lower()
    # vLLM finds a class by its name alone, so the name has to carry the alias.
    TokenizerRegistry.register(mode, __name__, _LOADER + alias.encode().hex())
    RENDERER_REGISTRY.register(mode, *_RENDERER)
    return mode


def __getattr__(name: str) -> Any:
    if not name.startswith(_LOADER):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    alias = bytes.fromhex(name.removeprefix(_LOADER)).decode()
    return types.SimpleNamespace(from_pretrained=functools.partial(_from_pretrained, alias))


def _from_pretrained(alias: str, path: Any, *_: Any, **options: Any) -> Any:
    from vllm.tokenizers.hf import get_cached_tokenizer

    kept = (options.get(name) for name in ("trust_remote_code", "revision", "truncation_side"))
    return get_cached_tokenizer(_for_vllm(alias, str(path), *kept))


def with_media_parts(parsed: list[Any], given: list[Any]) -> list[Any]:
    """The parsed messages, with parts for the content of those that came with images or the like.

    vLLM's renderer spells their placeholders into the text, where a marker would stay plain text.
    From parts, the chat template writes them.
    """
    messages = []
    for message, original in zip(parsed, given, strict=True):
        content = original.get("content")
        parts = list(map(_template_part, content)) if isinstance(content, list) else []
        has_media = any(part["type"] != "text" for part in parts)
        messages.append(message | {"content": parts} if has_media else message)
    return messages


def _template_part(part: Any) -> dict[str, str]:
    """One of vLLM's parts as chat templates take it. The renderer has kept its data."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    # A part without a type is known by its key, such as "image_url".
    kind = part.get("type") or " ".join(part)
    for modality in _MODALITIES:
        if modality in kind:
            return {"type": modality}
    return {"type": "text", "text": part.get("text") or part.get(kind) or ""}


def _for_vllm(alias: str, path: str, trusts_code: Any, revision: Any, cut_side: Any) -> Any:
    """The plugin's tokenizer of transformers, whose prompts the plugin writes."""
    loaded = load_tokenizer(
        path, custom_tokenizer=alias, trust_remote_code=bool(trusts_code), revision=revision
    )
    if not isinstance(loaded, PretrainedTokenizer):
        raise ConfigError(
            f"vLLM needs a tokenizer of transformers, and custom_tokenizer {alias!r} has none. "
            "Base its class on tokenrail.PretrainedTokenizer."
        )
    tokenizer = copy.copy(loaded._wrapped)

    class WithPlugin(type(tokenizer)):  # type: ignore[misc]
        tokenrail_tokenizer = loaded

        def apply_chat_template(self, conversation: Any = None, **options: Any) -> Any:
            # The renderer gives the messages both as they came and as it has parsed them.
            given = options.pop("messages", None)
            messages = with_media_parts(conversation, given) if conversation and given else None
            # As ids, so that a user's text that spells a marker stays text.
            options |= {"tokenize": True, "return_dict": False}
            try:
                return loaded.apply_chat_template(messages or conversation or given, **options)
            except TokenrailError as error:
                from vllm.exceptions import VLLMValidationError

                raise VLLMValidationError(str(error)) from error

        def __reduce__(self) -> Any:
            return _for_vllm, (alias, path, trusts_code, revision, cut_side)

    tokenizer.__class__, tokenizer.truncation_side = WithPlugin, cut_side or "left"
    return tokenizer
