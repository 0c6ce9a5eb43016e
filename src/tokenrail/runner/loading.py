"""Load a model, and choose the runner for it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors
import torch
import transformers

from tokenrail.errors import ConfigError, TokenizerError
from tokenrail.runner import fused
from tokenrail.runner.base import Runner
from tokenrail.runner.choice import Use, runner_for
from tokenrail.tokenizer.checkpoint import Checkpoint, as_ids
from tokenrail.types.backend import BackendType

_UNSTATED_CONTEXT = 4096


class LoadedModel(NamedTuple):
    runner: Runner
    # The logits of one position.
    width: int
    context: int
    stop_ids: list[int]
    config: Any


def read_model(
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: str | None,
    model_kwargs: Mapping[str, Any],
    may_fuse: bool,
) -> Any:
    is_plain = model_kwargs.keys() <= {"revision", "trust_remote_code"} and dtype in (
        None,
        "auto",
        "float32",
    )
    if (
        may_fuse
        and is_plain
        and _is_stored_in_bfloat16(Checkpoint(name, model_kwargs.get("revision")))
    ):
        # The fused kernels widen each weight as they use it, so no float32 copy is ever needed.
        model = _from_pretrained(name, device, "bfloat16", model_kwargs)
        if fused.fits_the_kernels(model):
            return model
        del model
    return _from_pretrained(name, device, dtype, model_kwargs)


def _is_stored_in_bfloat16(checkpoint: Checkpoint) -> bool:
    """The config's word for it is not enough, as a wrong one would round the weights."""
    try:
        shards = checkpoint.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        for filename in set(shards) or ["model.safetensors"]:
            with safetensors.safe_open(checkpoint.require(filename), "pt") as file:
                if any(file.get_slice(key).get_dtype() != "BF16" for key in file.keys()):  # noqa: SIM118
                    return False
    except (TokenizerError, safetensors.SafetensorError):
        return False
    return True


def _loader_of(checkpoint: Checkpoint) -> Any:
    """Some multimodal models have no class for text alone. They serve text as they are."""
    config = checkpoint.read_json("config.json")
    kind, names = config.get("model_type"), transformers.models.auto.modeling_auto
    is_causal = kind in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in (
        config.get("auto_map") or ()
    )
    if not is_causal and kind in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _from_pretrained(
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: str | None,
    model_kwargs: Mapping[str, Any],
) -> Any:
    # Half precision is slow or inexact on most CPUs, whatever the checkpoint is stored in.
    default = "float32" if device.type == "cpu" else "auto"
    options = {"dtype": default if dtype in (None, "auto") else dtype, **model_kwargs}
    checkpoint = Checkpoint(name, options.get("revision"))
    base = checkpoint.base()
    if base and not transformers.utils.is_peft_available():
        raise ConfigError(f"{checkpoint.name} is a PEFT adapter. To load it, run: pip install peft")
    try:
        model = _loader_of(base or checkpoint).from_pretrained(checkpoint.name, **options)
    except Exception as error:
        raise ConfigError(
            f"Cannot load model {os.fspath(name)!r}: {' '.join(str(error).split())[:600]} "
            "Give a hub name or a folder of a causal language model."
        ) from error
    if (
        getattr(model.config, "attn_logit_softcapping", None)
        and "attn_implementation" not in options
    ):
        model.set_attn_implementation("eager")
    is_placed = "device_map" in options or getattr(model, "is_quantized", False)
    return model if is_placed else model.to(device)


def prepare(
    model: Any, backend: BackendType, is_shared: bool, longest: int | None, most_sequences: int
) -> LoadedModel:
    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False) or model.get_output_embeddings() is None:
        raise ConfigError(
            f"model is a {type(model).__name__}, not a causal language model. For an "
            "encoder-decoder, use tokenrail.integrations.transformers.LogitsProcessor."
        )
    width = getattr(model.get_output_embeddings(), "out_features", config.vocab_size)
    context = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    sources = (getattr(model, "generation_config", None), config)
    stop_ids = [
        token for source in sources for token in as_ids(getattr(source, "eos_token_id", None))
    ]
    use = Use(backend, is_shared, min(longest or context, context), most_sequences)
    return LoadedModel(runner_for(model, use), width, context, stop_ids, config)
