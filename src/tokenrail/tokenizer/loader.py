"""The one way that a tokenizer gets loaded."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.checkpoint.gguf_file import is_other_than_gguf
from tokenrail.errors import ConfigError, HubError, TokenizerError
from tokenrail.files import read_text
from tokenrail.registry.hooks import call_with_accepted
from tokenrail.registry.plugins import installed
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.mistral import MistralTokenizer, is_mistral_backend
from tokenrail.tokenizer.pretrained import PretrainedTokenizer

# By the id of what each wraps, which it keeps alive; the most recently used come last.
_wrappers: dict[int, tuple[Any, Tokenizer]] = {}
_MOST_WRAPPERS = 4


def load_tokenizer(
    path: str | os.PathLike[str],
    *,
    custom_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Tokenizer:
    """The tokenizer of a hub name, a folder or a GGUF file, with the model's stop ids.

    `custom_tokenizer` is a plugin's alias, `module.Class` or `module:Class`. Without it, the plugin
    named as the checkpoint's `model_type` is used, and failing that transformers.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(custom_tokenizer, str | None):
        raise TokenizerError("Give the tokenizer's path, and custom_tokenizer, as strings.")
    checkpoint = Checkpoint.configured(path, {"revision": revision})
    model = checkpoint.base() or checkpoint
    if model is not checkpoint and not checkpoint.find("tokenizer_config.json"):
        checkpoint = model
    aliases = installed().tokenizers
    identifier = custom_tokenizer
    if identifier is None:
        model_type = str(model.read_json("config.json").get("model_type"))
        identifier = model_type if model_type in aliases.claims else None
    plugin = None if identifier is None else aliases.resolve(identifier)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    options |= checkpoint.access.options()
    # A plugin may read a file of its own kind, such as tiktoken's, which has no stop ids.
    is_other_file = plugin is not None and is_other_than_gguf(checkpoint.name)
    stop_ids = [] if is_other_file else model.stop_ids()
    try:
        if plugin is None:
            loaded = _without_plugin(checkpoint, options)
        else:
            loaded = call_with_accepted(plugin.from_pretrained, checkpoint.name, **options)
        tokenizer = as_tokenizer(loaded)
        if not any(tokenizer.token_bytes):
            raise TokenizerError(f"{checkpoint.name} has no tokenizer.json or other vocabulary.")
    except Exception as error:
        is_gguf = not is_other_file and checkpoint.gguf
        if isinstance(error, HubError) or (is_gguf and isinstance(error, ConfigError)):
            raise
        how = f" with custom_tokenizer {identifier!r}" if identifier else ""
        raise TokenizerError(
            f"Cannot load the tokenizer of {checkpoint.name}{how}: {_cause(error, checkpoint)}"
        ) from error
    return tokenizer.for_model(stop_ids)


def _without_plugin(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    if checkpoint.gguf:
        return PretrainedTokenizer.from_pretrained(checkpoint)
    if folder := checkpoint.tokenizer_folder():
        return _from_folder(checkpoint, folder)
    import transformers

    return transformers.AutoTokenizer.from_pretrained(checkpoint.name, **options)


def _from_folder(checkpoint: Checkpoint, folder: Path) -> Any:
    """Load a tokenizer offline. Given a name, transformers would always call the hub."""
    import transformers

    if checkpoint.read_json("tokenizer_config.json").get("tokenizer_class"):
        # The model's own class of config is then of no use, and may take a second to import.
        config, settings = transformers.PreTrainedConfig(), checkpoint.read_json("config.json")
        config.model_type, config.model_name = (
            settings.get("model_type", ""),
            settings.get("model_name"),
        )
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
        except ValueError:
            config = transformers.PreTrainedConfig.from_pretrained(folder)
    # It chooses some tokenizers by the model's name.
    config.name_or_path = checkpoint.name
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config)
    tokenizer.name_or_path = checkpoint.name
    return tokenizer


def load_configured_tokenizer(settings: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that the arguments of `LLM` name."""
    name, options = settings.get("tokenizer"), dict(settings.get("model_kwargs") or {})
    if name:
        # The revision is the model's.
        options.pop("revision", None)
    name = name or settings["model"]
    tokenizer = load_tokenizer(
        Checkpoint.configured(name, options) if isinstance(name, str | os.PathLike) else name,
        custom_tokenizer=settings.get("custom_tokenizer"),
        trust_remote_code=bool(settings.get("trust_remote_code")),
    )
    return with_template(tokenizer, settings.get("chat_template"))


def with_template(tokenizer: Tokenizer, template: str | os.PathLike[str] | None) -> Tokenizer:
    """The tokenizer with another chat template, which is Jinja text or a file."""
    if template is None:
        return tokenizer
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(template, str) or not ("{{" in template or "{%" in template):
        template = read_text(template, "chat_template", ConfigError)
    try:
        # It is checked as transformers reads it, with the tags that transformers adds.
        render_jinja_template([], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"chat_template is malformed at line {error.lineno}: {error}. Correct it."
        ) from None
    return tokenizer.with_chat_template(template)


def _cause(error: Exception, checkpoint: Checkpoint) -> str:
    if isinstance(error, TokenizerError):
        return str(error)
    try:
        # transformers does not say which file it could not parse.
        for filename in ("tokenizer_config.json", "tokenizer.json"):
            checkpoint.read_json(filename)
    except TokenizerError as corrupt:
        return str(corrupt)
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message} Check the name and its tokenizer.json."


def as_tokenizer(given: Any) -> Tokenizer:
    """`given` as a Tokenizer. One of transformers keeps its wrapper, so that caches are shared."""
    if isinstance(given, Tokenizer):
        return given
    if is_mistral_backend(given):
        return _wrapper(given, (given,), lambda: MistralTokenizer(given))
    # TensorRT-LLM's classes keep theirs in `.tokenizer`.
    inner: Any = (
        given if hasattr(type(given), "added_tokens_decoder") else getattr(given, "tokenizer", None)
    )
    if (added := getattr(inner, "added_tokens_decoder", None)) is None:
        raise TokenizerError(
            f"Got a {type(given).__name__} as a tokenizer. Give a tokenrail.Tokenizer, such as "
            "load_tokenizer returns, or a tokenizer of transformers."
        )
    state = (given, len(added), inner.chat_template, inner.eos_token)
    return _wrapper(given, state, lambda: PretrainedTokenizer(inner, given))


def _wrapper(given: Any, state: tuple, wrap: Callable[[], Tokenizer]) -> Tokenizer:
    known = _wrappers.pop(id(given), None)
    if known is None or known[0] != state:
        known = state, wrap()
    _wrappers[id(given)] = known
    if len(_wrappers) > _MOST_WRAPPERS:
        del _wrappers[next(iter(_wrappers))]
    return known[1]
