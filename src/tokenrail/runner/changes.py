"""Notice what the owner of a loaded model has done to it, beyond training its weights in place."""

from typing import Any

import torch

# These are compared in their own ways, or make no difference to a view.
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
# A trainer switches gradient checkpointing off and on around each rollout, which renews these.
_OF_TRAINING = {
    "gradient_checkpointing",
    "_gradient_checkpointing_func",
    "_require_grads_hook",
    "_require_grads_hooks",
}
_IGNORED = _OF_EVERY_MODULE | _OF_TRAINING
_PLAIN = (bool, int, float, str, type(None))


def fingerprint(model: Any) -> list[Any]:
    """Mark the model's structure.

    Two fingerprints are equal if a view, and the CUDA graphs made of it, would be the same.
    """
    device = model.device.type
    marks: list[Any] = [_attributes(model.config.get_text_config())]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        marks.append(torch.get_autocast_dtype(device))
    if device == "cuda":
        marks.append(has_hooks(model))
    for module in model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        # The module itself, as the id of one that was freed may be given to another.
        marks += module, _attributes(module), [_place(tensor) for tensor in tensors]
    return marks


def has_hooks(model: Any) -> bool:
    """Whether the model has forward hooks, which a graph's replay would skip.

    Those of transformers do not count, as they do nothing in a plain pass.
    """
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def _place(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else (tensor.data_ptr(), tensor.dtype, tensor.shape)


def _attributes(owner: Any) -> list[Any]:
    return [(name, _mark(each)) for name, each in vars(owner).items() if name not in _IGNORED]


def _mark(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if type(value) is dict:
        return [(key, _mark(each)) for key, each in value.items()]
    return [_mark(each) for each in value] if type(value) in (list, tuple) else id(value)
