"""From settings to an engine."""

import logging
import os
import sys
from typing import Any, NamedTuple

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.checkpoint.tuning_file import read_tuning
from tokenrail.config import EngineConfig, SpeculativeConfig
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.engine.engine import Engine
from tokenrail.errors import ConfigError, TokenizerError
from tokenrail.kernels.backends import choose_backend, require_available
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.local.vision import Vision
from tokenrail.runner.loading import LoadedModel, LoadOptions, device_of, prepare, read_model
from tokenrail.runner.stock.model import unwrapped
from tokenrail.runner.vision.parts import VisionParts
from tokenrail.speculation.draft_model import ModelDrafter
from tokenrail.speculation.drafter import Drafter
from tokenrail.speculation.lookup import LookupDrafter
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.loader import as_tokenizer, load_configured_tokenizer, with_template
from tokenrail.types.backend import BackendType
from tokenrail.types.tuning import Tuning

logger = logging.getLogger("tokenrail")


class Assembly(NamedTuple):
    """The parts of a local model."""

    tokenizer: Tokenizer
    backend: BackendType
    requests: RequestBuilder
    engine: Engine
    tuning: Tuning | None


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def assemble(config: EngineConfig) -> Assembly:
    grammar_backend_named(config.grammar_backend)
    if config.backend:
        require_available(config.backend)
    is_shared, tuning = not _is_name(config.model), None
    if not is_shared:
        # The tokenizer and the weights share one look-up of the name.
        checkpoint = Checkpoint.configured(config.model, config.model_kwargs)
        config = config.model_copy(update={"model": checkpoint})
        tuning = read_tuning(checkpoint)
    device = _device(config)
    tokenizer, failure = None, None
    try:
        tokenizer = _tokenizer(config)
    except TokenizerError as error:
        # Where the model's own name is wrong, that is the error to report.
        if config.custom_tokenizer or config.tokenizer or is_shared:
            raise
        failure = error
    model = _model(config.model, config, device, config.model_kwargs, config.quantization)
    if tokenizer is None:
        raise failure or AssertionError
    backend = choose_backend(config.backend, device_of(model))
    loaded = prepare(
        model, backend, is_shared, config.max_seq_len, config.max_batch_size, config.quantization
    )
    if (config.max_seq_len or 0) > loaded.context:
        raise ConfigError(
            f"max_seq_len={config.max_seq_len} is past the model's context. Use at most "
            f"{loaded.context}."
        )
    context = config.max_seq_len or loaded.context
    tokenizer = tokenizer.for_model(loaded.stop_ids, loaded.vocab_size)
    stock = model if isinstance(model, torch.nn.Module) else None
    name = getattr(stock, "name_or_path", "") if is_shared else config.model
    parts = VisionParts(name, stock, loaded.runner, config.quantization)
    vision = Vision(
        parts, tokenizer, is_shared, bool(config.chat_template or config.custom_tokenizer)
    )
    requests = RequestBuilder(
        tokenizer, loaded.vocab_size, context, config.grammar_backend, config.jump_forward, vision
    )
    engine = Engine(
        loaded.runner,
        _drafter(config, loaded, context, tokenizer, backend),
        backend,
        vocab_size=max(len(tokenizer), max(tokenizer.stop_ids, default=0) + 1),
        max_batch_size=config.max_batch_size or loaded.runner.default_batch_size,
        has_shared_weights=is_shared,
    )
    return Assembly(tokenizer, backend, requests, engine, tuning)


def _device(config: EngineConfig) -> torch.device:
    """The device to load a model on, if it is given by name."""
    if not config.quantization:
        wants_cuda = torch.cuda.is_available() and config.backend is not BackendType.CPU
        return torch.device("cuda" if wants_cuda else "cpu")
    if not _is_name(config.model):
        raise ConfigError("quantization cannot change a loaded model. Give its name or folder.")
    if config.backend not in (None, BackendType.CPU):
        raise ConfigError(
            f"quantization={config.quantization!r} is for backend 'cpu'. With another, give "
            "transformers' own quantization_config in model_kwargs."
        )
    if config.backend is None and torch.cuda.is_available():
        logger.warning("With quantization the model runs on the CPU, although there is a GPU.")
    return torch.device("cpu")


def _model(
    model: Any,
    config: EngineConfig,
    device: torch.device,
    options: dict[str, Any],
    quantization: str | None = None,
) -> Any:
    if _is_name(model):
        options = {"trust_remote_code": config.trust_remote_code, **options}
        may_fuse = device.type == "cpu" and config.backend in (None, BackendType.CPU)
        return read_model(model, LoadOptions(device, may_fuse, config.dtype, quantization, options))
    model = unwrapped(model)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise ConfigError(
            f"model is a {type(model).__name__}. Give a hub name, a folder or a transformers model."
        )
    if options or config.dtype not in (None, "auto", str(model.dtype).removeprefix("torch.")):
        raise ConfigError(
            "dtype and model_kwargs cannot change a loaded model. Load it that way, or give its "
            "name."
        )
    return model


def _tokenizer(config: EngineConfig) -> Tokenizer:
    source = config.tokenizer
    if source is not None and not _is_name(source):
        if config.custom_tokenizer:
            raise ConfigError(
                "custom_tokenizer cannot apply to a tokenizer object. Give only one of them."
            )
        return with_template(as_tokenizer(source), config.chat_template)
    name = (
        config.model
        if _is_name(config.model)
        else getattr(unwrapped(config.model), "name_or_path", "")
    )
    if not (source or name):
        raise ConfigError(
            "model has no name to load its tokenizer from. Give a hub name or a folder, or a "
            "tokenizer."
        )
    return load_configured_tokenizer(dict(config) | {"model": name})


def _drafter(
    config: EngineConfig,
    target: LoadedModel,
    context: int,
    tokenizer: Tokenizer,
    backend: BackendType,
) -> Drafter | None:
    wanted = config.speculative
    if wanted is None and target.runner.lookup_batch_size:
        wanted = SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=6,
            prompt_lookup_min=1,
            prompt_lookup_max=4,
            disable_by_batch_size=target.runner.lookup_batch_size + 1,
        )
    if not wanted:
        return None
    count, draft = wanted.num_speculative_tokens, None
    if wanted.method == "draft_model":
        options = {"revision": wanted.revision} if wanted.revision else {}
        draft = prepare(
            _model(wanted.model, config, target.runner.device, options),
            backend,
            not _is_name(wanted.model),
            context,
            config.max_batch_size,
        )
        count, context = _checked_count(count, draft, target), min(context, draft.context)
    if (wanted.max_model_len or 0) > context:
        raise ConfigError(
            f"max_model_len={wanted.max_model_len} is past a model's context. Use at most "
            f"{context}."
        )
    limits = (
        count or 0,
        (wanted.disable_by_batch_size or sys.maxsize) - 1,
        wanted.max_model_len or context,
    )
    if draft:
        return ModelDrafter(draft.runner, backend, *limits)
    sizes = range(wanted.prompt_lookup_min or 1, (wanted.prompt_lookup_max or 1) + 1)
    return LookupDrafter(compiler_for(tokenizer).vocabulary, sizes, *limits)


def _checked_count(count: int | None, draft: LoadedModel, target: LoadedModel) -> int:
    if draft.vocab_size != target.vocab_size:
        raise ConfigError(
            f"The speculative model has a vocabulary of {draft.vocab_size} (vocab_size), and the "
            f"target one of {target.vocab_size}. Use a draft of the same family."
        )
    predicted = draft.n_predict
    if not (count or predicted):
        raise ConfigError(
            "num_speculative_tokens is missing, and the draft's config has no n_predict. Give it."
        )
    if count and predicted and count > predicted and count % predicted:
        raise ConfigError(
            f"num_speculative_tokens={count} must be a multiple of the draft's "
            f"n_predict={predicted}."
        )
    return count or predicted or 0
