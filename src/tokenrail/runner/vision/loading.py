"""Load the part of a vision-language model that turns images into embeddings."""

import logging
from typing import Any

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.errors import ConfigError
from tokenrail.runner.fused.linear import put_on_panels

_TEXT_SIDES = ("language_model", "text_model")


def load_tower(checkpoint: Checkpoint, quantization: str | None) -> Any:
    """Load the model with none of its text layers, for one that runs on the fused kernels."""
    import transformers

    options = checkpoint.access.options()
    config = transformers.AutoConfig.from_pretrained(checkpoint.name, **options)
    text = config.get_text_config()
    text.num_hidden_layers = 0
    if getattr(text, "layer_types", None):
        text.layer_types = []
    # It would list all the text layers as unexpected.
    reporter = logging.getLogger("transformers.modeling_utils")
    reporter.addFilter(_is_not_a_report)
    try:
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            checkpoint.name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    finally:
        reporter.removeFilter(_is_not_a_report)
    for name in sorted(report["missing_keys"]):
        raise ConfigError(f"{checkpoint.name} has no tensor {name}. Download it again.")
    tower = model.model
    for name in _TEXT_SIDES:
        if hasattr(tower, name):
            delattr(tower, name)
    put_on_panels(tower, quantization)
    return tower


def _is_not_a_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in record.getMessage()
