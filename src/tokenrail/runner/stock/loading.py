"""Have transformers load a model."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.checkpoint.gguf_file import GgufFile
from tokenrail.errors import ConfigError, Unsuited
from tokenrail.weights.decoder import Malformed
from tokenrail.weights.from_gguf import has_scaled_rope, read_gguf, type_of_file
from tokenrail.weights.from_safetensors import saved_vocab_size
from tokenrail.weights.to_transformers import build_model

logger = logging.getLogger("tokenrail")

# The keys of `model_kwargs` that only say which files to read.
OPTIONS_OF_READING = {"revision", "token", "cache_dir", "trust_remote_code"}


def from_pretrained(
    checkpoint: Checkpoint, device: torch.device, dtype: str | None, model_kwargs: Mapping[str, Any]
) -> Any:
    # Half precision is slow or inexact on most CPUs, whatever the checkpoint is stored in.
    default = "float32" if device.type == "cpu" else "bfloat16" if checkpoint.gguf else "auto"
    options = {"dtype": default if dtype in (None, "auto") else dtype, **model_kwargs}
    if checkpoint.gguf:
        model = _of_gguf(checkpoint.gguf, device, options)
        model.generation_config.eos_token_id = checkpoint.stop_ids()
    else:
        model = _ordinary(checkpoint, options)
    if (
        getattr(model.config, "attn_logit_softcapping", None)
        and "attn_implementation" not in options
    ):
        model.set_attn_implementation("eager")
    is_placed = "device_map" in options or getattr(model, "is_quantized", False)
    return model if is_placed else model.to(device)


def _ordinary(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    import transformers

    base = checkpoint.base()
    if base and not transformers.utils.is_peft_available():
        raise ConfigError(f"{checkpoint.name} is a PEFT adapter. To load it, run: pip install peft")
    try:
        if not base:
            return _pretrained(checkpoint, options)
        import peft

        # transformers' own way to load an adapter leaves out DoRA's magnitudes.
        model = _pretrained(base, options | {"revision": base.revision})
        if size := saved_vocab_size(checkpoint):
            model.resize_token_embeddings(size, mean_resizing=False)
        return peft.PeftModel.from_pretrained(model, checkpoint.name, **checkpoint.access.options())
    except Exception as error:
        raise ConfigError(
            f"Cannot load model {checkpoint.name!r}: {' '.join(str(error).split())[:600]} "
            "Give a hub name or a folder of a causal language model, a GGUF file, or repo:QUANT."
        ) from error


def _pretrained(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    is_usual = options.keys() <= {"dtype", *OPTIONS_OF_READING}
    source = (is_usual and checkpoint.cached_model()) or checkpoint.name
    loader = _loader_of(checkpoint)
    model, report = loader.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        # transformers has put random weights in their place.
        raise ValueError(f"It has no tensor {missing[0]}, and lacks {len(missing)} in all.")
    return model


def _loader_of(checkpoint: Checkpoint) -> Any:
    """Choose the auto class that loads the checkpoint.

    Some multimodal models have no class for text alone. They serve text as they are.
    """
    import transformers

    config = checkpoint.read_json("config.json")
    kind, names = config.get("model_type"), transformers.models.auto.modeling_auto
    is_causal = kind in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in (
        config.get("auto_map") or ()
    )
    if not is_causal and kind in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _of_gguf(file: GgufFile, device: torch.device, options: dict[str, Any]) -> Any:
    """A model with the file's weights as floats, from tokenrail's own reading if it has one."""
    model_type = type_of_file(file)
    if model_type and options.keys() <= {"dtype", *OPTIONS_OF_READING}:
        try:
            return build_model(read_gguf(file), model_type, device, options["dtype"])
        except Malformed as error:
            raise ConfigError(f"Cannot run {file.path}: {error}. Use another file.") from None
        except Unsuited as error:
            logger.info("transformers reads %s, because %s.", file.path.name, error)
    return _converted(file, options)


def _converted(file: GgufFile, options: dict[str, Any]) -> Any:
    import transformers

    try:
        if file.settings.get("split.count", 1) > 1:
            raise ValueError("it is in several parts, which llama-gguf-split --merge can join")
        if has_scaled_rope(file):
            raise ValueError("it would go through transformers, which drops its RoPE scaling")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            str(file.path.absolute().parent),
            gguf_file=str(file.path.absolute()),
            output_loading_info=True,
            **options,
        )
        for name in report["missing_keys"]:
            raise ValueError(f"it has no tensor for {name}")
    except Exception as error:
        raise ConfigError(
            f"Cannot run {file.path}, a GGUF file of the architecture "
            f"{file.architecture!r}: {' '.join(str(error).split())[:400].rstrip('.')}. Give the "
            "model's own checkpoint."
        ) from error
    return model
