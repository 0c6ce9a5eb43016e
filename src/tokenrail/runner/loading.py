"""Load a model, and choose the runner for it."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint, as_ids
from tokenrail.errors import ConfigError, Unsuited
from tokenrail.runner.base import Runner, RunnerOptions, announce
from tokenrail.runner.fused.hybrid import fused_runner
from tokenrail.runner.stock.loading import OPTIONS_OF_READING, from_pretrained
from tokenrail.types.backend import BackendType
from tokenrail.weights.architectures import ARCHITECTURES
from tokenrail.weights.decoder import Decoder, Malformed
from tokenrail.weights.from_gguf import read_gguf, type_of_file
from tokenrail.weights.from_safetensors import NotInSafetensors, read_checkpoint
from tokenrail.weights.from_transformers import describe_loaded

_UNSTATED_CONTEXT = 4096
_FLOAT_KINDS = {"float16": "F16", "bfloat16": "BF16"}


class LoadOptions(NamedTuple):
    """How to load a model that is given by name."""

    device: torch.device
    may_fuse: bool
    dtype: str | None
    quantization: str | None
    model_kwargs: Mapping[str, Any]


class LoadedModel(NamedTuple):
    runner: Runner
    # How many logits a position has, which may be more than the tokenizer has tokens.
    vocab_size: int
    context: int
    stop_ids: list[int]
    n_predict: int | None


def read_model(name: str | os.PathLike[str], options: LoadOptions) -> Any:
    """Load a `Decoder` if the fused kernels can serve it, and else a model of transformers."""
    checkpoint, model = Checkpoint.configured(name, options.model_kwargs), None
    if not options.may_fuse:
        return from_pretrained(checkpoint, options.device, options.dtype, options.model_kwargs)
    try:
        if options.model_kwargs.keys() <= OPTIONS_OF_READING:
            with contextlib.suppress(NotInSafetensors):
                return _read_files(checkpoint, options)
        model = from_pretrained(checkpoint, options.device, options.dtype, options.model_kwargs)
        return describe_loaded(model)
    except Unsuited as error:
        reason = str(error)
        if checkpoint.gguf and isinstance(error, Malformed):
            raise ConfigError(
                f"Cannot run {checkpoint.name}: {reason}. Use another file."
            ) from None
    if options.quantization:
        raise ConfigError(
            f"quantization={options.quantization!r} needs the fused CPU kernels, which cannot "
            f"serve {checkpoint.name} because {reason}. Check the name, or leave quantization out."
        )
    model = model or from_pretrained(
        checkpoint, options.device, options.dtype, options.model_kwargs
    )
    announce(type(model).__name__, f"without the fused CPU kernels, because {reason}")
    return model


def _read_files(checkpoint: Checkpoint, options: LoadOptions) -> Decoder:
    kind = _FLOAT_KINDS.get(options.dtype or "", "F32")
    if not checkpoint.gguf:
        return read_checkpoint(
            checkpoint, kind, bool(options.model_kwargs.get("trust_remote_code"))
        )
    decoder = read_gguf(checkpoint.gguf)
    if kind != "F32":
        traits = ARCHITECTURES[type_of_file(checkpoint.gguf) or ""]
        # Released programs give these files a dtype, and get the stock layers.
        if traits.has_experts or traits.recurrence or traits.has_layer_extras:
            raise Unsuited(f"dtype={options.dtype!r} asks for its weights as floats")
        raise ConfigError(
            f"dtype={options.dtype!r} cannot apply to a GGUF file on the CPU kernels, which keep "
            "the file's own types. Leave it out."
        )
    decoder.stop_ids = checkpoint.stop_ids()
    return decoder


def device_of(model: Any) -> torch.device:
    return torch.device("cpu") if isinstance(model, Decoder) else model.device


def prepare(
    model: Any,
    backend: BackendType,
    is_shared: bool,
    longest: int | None,
    most_sequences: int | None,
    quantization: str | None = None,
) -> LoadedModel:
    """Make the runner for a model, and read what the engine needs of its config."""
    if isinstance(model, Decoder):
        runner = fused_runner(model, quantization)
        announce(model.name, f"on the fused CPU kernels, with {runner.arithmetic}")
        vocab_size = model.head.weight.shape[0]
        return LoadedModel(runner, vocab_size, model.context, model.stop_ids, model.n_predict)
    # This imports the models of transformers, which takes seconds.
    from tokenrail.runner.choice import runner_for

    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False) or model.get_output_embeddings() is None:
        raise ConfigError(
            f"model is a {type(model).__name__}, not a causal language model. For an "
            "encoder-decoder, use tokenrail.integrations.transformers.LogitsProcessor."
        )
    vocab_size = getattr(model.get_output_embeddings(), "out_features", config.vocab_size)
    context = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    sources = (getattr(model, "generation_config", None), config)
    stop_ids = [
        token for source in sources for token in as_ids(getattr(source, "eos_token_id", None))
    ]
    options = RunnerOptions(backend, is_shared, min(longest or context, context), most_sequences)
    predicted = getattr(config, "n_predict", None)
    return LoadedModel(runner_for(model, options), vocab_size, context, stop_ids, predicted)
