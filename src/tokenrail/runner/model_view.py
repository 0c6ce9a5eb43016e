"""A view of a model that shares its weights and hooks, but has its own mode and attention."""

import copy
from typing import Any

import torch


def view_of(model: Any, attention: str) -> Any:
    configs: dict[int, Any] = {}

    def twin_of(module: torch.nn.Module) -> torch.nn.Module:
        twin = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module), training=False)
        state["_modules"] = {
            name: None if child is None else twin_of(child)
            for name, child in module._modules.items()
        }
        if (config := state.get("config")) is not None:
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                configs[id(config)]._attn_implementation_internal = attention
            state["config"] = configs[id(config)]
        return twin

    return twin_of(model)
