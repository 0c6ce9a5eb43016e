"""What the runners need to know of any model of transformers, however it is wrapped."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from tokenrail.weights import from_transformers

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def unwrapped(model: Any) -> Any:
    """The model without what data-parallel training and `torch.compile` put around it."""
    while isinstance(model, _PARALLEL) or "_orig_mod" in getattr(model, "_modules", ()):
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    return model


def base_of(model: Any) -> Any:
    """The model inside a PEFT model, to which that hands its arguments."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_learnt_prompt(model: Any) -> bool:
    """Whether an adapter puts tokens before every input, as PEFT's prompt tuning does."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


def is_causal(model: Any) -> bool:
    return from_transformers.is_causal(model.config)


def longrope_threshold(model: Any) -> int:
    """The length past which LongRoPE changes the frequencies for all of a sequence's tokens."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    limits = (
        kind["original_max_position_embeddings"]
        for kind in kinds
        if kind.get("rope_type") == "longrope"
    )
    return min(limits, default=sys.maxsize)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
