"""Find out whether the packed runner computes for an image what the model itself does."""

from collections.abc import Mapping
from typing import Any

import torch

from tokenrail.runner.images import PromptImages
from tokenrail.runner.packed.hybrid import runner_of
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.stock.model import base_of
from tokenrail.runner.stock.view import override, view_of
from tokenrail.runner.trial import require_close
from tokenrail.runner.vision.tower import on_device

# Any text will do after the image. Its logits are compared.
TEXT = [11, 48, 85, 122, 159, 196]


def require_agreement(
    model: Any, inputs: Mapping[str, Any], encoded: Any, images: PromptImages
) -> None:
    """Raise `Unsuited` unless both give the same logits for an image that `TEXT` follows.

    `inputs` is what the processor gives for the image alone, and `encoded` what the tower does.
    """
    prompt = inputs["input_ids"][0].tolist() + TEXT
    own = {name: value for name, value in inputs.items() if name != "attention_mask"}
    for name in own.keys() & {"token_type_ids", "mm_token_type_ids"}:
        own[name] = torch.nn.functional.pad(own[name], (0, len(TEXT)))
    own["input_ids"] = torch.tensor([prompt])
    # On a view the model can be told the tower's output, and keeps nothing of this pass.
    view = view_of(model, model.config.get_text_config()._attn_implementation)
    override(base_of(view).model, "get_image_features", lambda *_, **__: encoded)
    with torch.inference_mode():
        output = view(**on_device(own, model), use_cache=False, logits_to_keep=len(TEXT))
    # The engine's runner belongs to the engine's thread.
    runner = runner_of(PackedModel(model, len(prompt)))
    slot = runner.open(keyed := images.keyed(prompt).tolist())
    slot.images = images
    runner.queue(slot, keyed, list(range(len(prompt) - len(TEXT), len(prompt))))
    require_close(model, runner.run(), output.logits[0, -len(TEXT) :].float())
