"""Load a checkpoint's image processor, and its tower without the text side."""

import logging
from typing import Any

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.errors import Unsuited

# What a processor may have for other media. Each needs a library that images can do without.
_OTHER_MEDIA = ("video_processor", "feature_extractor")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


def for_images_alone(processor: Any) -> Any:
    """A subclass of a processor that takes any stand-in for the parts of other media."""
    checks_nothing = {"check_argument_for_proper_class": lambda *_: None}
    return type(processor.__name__, (processor,), checks_nothing)


def load_processor(checkpoint: Checkpoint, model_type: str) -> Any:
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    named = (checkpoint.read_json(file).get("processor_class") for file in _PROCESSOR_FILES)
    name = next(filter(None, named), None) or PROCESSOR_MAPPING_NAMES.get(model_type, "")
    if not (kind := getattr(transformers, name, None)):
        raise Unsuited(f"transformers has no processor {name or 'for it'}")
    absent = {part: False for part in kind.get_attributes() if part in _OTHER_MEDIA}
    options = checkpoint.access.options()
    return for_images_alone(kind).from_pretrained(checkpoint.name, **absent, **options)


def shrink_text_side(config: Any) -> None:
    """Leave the text side of a config no layers, and embeddings of next to no size."""
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if hasattr(text, name):
            setattr(text, name, 0)
    if hasattr(config, "audio_config"):
        config.audio_config = None


def load_tower(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Load the base model with none of its text side's weights."""
    import transformers

    options = checkpoint.access.options()
    config = transformers.AutoConfig.from_pretrained(checkpoint.name, **options)
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    shrink_text_side(config)
    # It would list all the text layers as unexpected.
    reporter = logging.getLogger("transformers.modeling_utils")
    reporter.addFilter(_is_not_a_report)
    try:
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            checkpoint.name,
            config=config,
            # Converting the text side's embeddings, only to drop them, could take gigabytes.
            dtype="auto" if dtype is torch.float32 else dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        reporter.removeFilter(_is_not_a_report)
    for name in sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        if "embed_tokens" not in name and "lm_head" not in name:
            raise Unsuited(f"its tensor {name} is missing or has the wrong shape")
    model.model.config.get_text_config().pad_token_id = pad_id
    return model.model.float() if dtype is torch.float32 else model.model


def _is_not_a_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in record.getMessage()
