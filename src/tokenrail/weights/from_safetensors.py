"""Describe a checkpoint of safetensors files, with any LoRA adapter merged into it."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.errors import TokenizerError, Unsuited
from tokenrail.weights import from_transformers
from tokenrail.weights.decoder import Decoder
from tokenrail.weights.expert_layouts import with_mxfp4_joined
from tokenrail.weights.stored import FLOAT_TYPES, Stored, in_file

_LORA_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
# A tensor that an adapter has whole, such as an embedding with added tokens.
_WHOLE = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)?\.(weight|bias)")
# The settings of an adapter that the merge follows, and those that matter only to training. Any
# other must be off.
_KNOWN_LORA_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "revision"),
    *("init_lora_weights", "lora_dropout", "task_type", "base_model_name_or_path", "auto_mapping"),
    *("inference_mode", "peft_version", "megatron_core", "qalora_group_size", "modules_to_save"),
}

_DEFAULTS_THAT_DIFFER = {"intermediate_size", "num_key_value_heads", "max_position_embeddings"}


class NotInSafetensors(Exception):
    """The checkpoint cannot be read here. transformers may still read it, or else say why not."""


def read_checkpoint(checkpoint: Checkpoint, kind: str, trusts_code: bool) -> Decoder:
    """Describe the checkpoint's decoder, with its weights rounded to the float type `kind`."""
    base = checkpoint.base() or checkpoint
    settings = base.read_json("config.json")
    if not settings:
        raise NotInSafetensors
    from_transformers.require_served(settings)
    if "auto_map" in settings and trusts_code:
        raise Unsuited("it has code of its own")
    quantised = settings.get("quantization_config")
    if quantised and quantised.get("quant_method") != "mxfp4":
        raise Unsuited("it is already quantised")
    try:
        config = _config_of(base, settings)
        files = [base.download(name) for name in base.weight_files()]
    except Exception as error:
        raise NotInSafetensors from error
    stored = {name: tensor for path in files for name, tensor in _tensors_in(path).items()}
    tensors = from_transformers.text_tensors(config, _rounded(with_mxfp4_joined(stored), kind))
    if checkpoint.find_at_hand("adapter_config.json"):
        _merge_adapter(checkpoint, config, tensors)
    decoder = from_transformers.describe(config, tensors)
    decoder.stop_ids = base.stop_ids() + decoder.stop_ids
    return decoder


def _config_of(checkpoint: Checkpoint, settings: dict[str, Any]) -> Any:
    import transformers

    if settings["model_type"] == "llama" and settings.keys() >= _DEFAULTS_THAT_DIFFER:
        # Llama's own class imports half of transformers. Mistral's has the same fields.
        config = transformers.MistralConfig.from_dict(settings | {"model_type": "mistral"})
        config.model_type = "llama"
        return config
    path = checkpoint.require("config.json")
    return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)


def _rounded(tensors: dict[str, Stored], kind: str) -> dict[str, Stored]:
    return {
        name: each.rounded(kind) if each.kind in FLOAT_TYPES else each
        for name, each in tensors.items()
    }


def _tensors_in(path: Path) -> dict[str, Stored]:
    try:
        # The library checks the header, but does not tell where a tensor lies.
        with safetensors.safe_open(path, "np"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        raise Unsuited(f"{path} is corrupt ({error})") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = in_file(path, 8 + length + start, end - start, entry["dtype"], shape)
    return tensors


def _merge_adapter(adapter: Checkpoint, config: Any, tensors: dict[str, Stored]) -> None:
    settings = adapter.read_json("adapter_config.json")
    if settings.get("peft_type") != "LORA":
        raise Unsuited(f"its adapter is of the type {settings.get('peft_type')}")
    for name in settings.keys() - _KNOWN_LORA_SETTINGS:
        if settings[name]:
            raise Unsuited(f"its adapter uses {name}")
    # The other ways to start an adapter also change the weights beneath it.
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva"):
        raise Unsuited(f"its adapter was begun with {settings['init_lora_weights']}")
    try:
        factors = _tensors_in(adapter.require("adapter_model.safetensors"))
    except TokenizerError:
        raise Unsuited("its adapter is not a safetensors file") from None
    for name in [name for name in factors if "lora_" not in name]:
        if match := _WHOLE.fullmatch(name):
            whole = {f"{match[1]}.{match[2]}": factors.pop(name)}
            # peft saves a trained embedding under its inner names too.
            if not match[1].endswith((".modules_to_save", ".original_module")):
                tensors |= from_transformers.renamed_for_text(whole)
    if size := saved_vocab_size(adapter):
        config.get_text_config().vocab_size = size
    for name in list(factors):
        if match := _LORA_FACTOR.fullmatch(name):
            down, up = factors.pop(name), factors.pop(name.replace("lora_A", "lora_B"), None)
            # An adapter of a multimodal model names its layers as that does.
            for target in from_transformers.renamed_for_text({f"{match[1]}.weight": down}):
                base = tensors.get(target)
                if not (base and up) or (up.shape[0], down.shape[1]) != base.shape:
                    raise Unsuited(f"its adapter's tensor {name} does not fit the model")
                scale = _scale(settings, match[1], down.shape[0])
                tensors[target] = _with_update(base, up.floats() * scale, down.floats())
    for name in factors:
        raise Unsuited(f"its adapter has the tensor {name}")


def saved_vocab_size(adapter: Checkpoint) -> int | None:
    """The rows of the embedding that an adapter has saved, as it does if tokens were added."""
    path = adapter.find("adapter_model.safetensors")
    for name, tensor in _tensors_in(path).items() if path else ():
        if (match := _WHOLE.fullmatch(name)) and match[1].endswith(("embed_tokens", "wte")):
            return tensor.shape[0]
    return None


def adapts_tower(checkpoint: Checkpoint) -> bool:
    """Whether it is an adapter with tensors for more than the text side."""
    path = checkpoint.find("adapter_model.safetensors") if checkpoint.base() else None
    tensors = _tensors_in(path) if path else {}
    return len(from_transformers.renamed_for_text(tensors)) < len(tensors)


def _scale(settings: dict[str, Any], layer: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    alphas = [value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer)]
    alpha = alphas[0] if alphas else settings.get("lora_alpha", 8)
    return alpha / (rank**0.5 if settings.get("use_rslora") else rank)


def _with_update(base: Stored, up: np.ndarray, down: np.ndarray) -> Stored:
    def read(start: int, stop: int) -> np.ndarray:
        return (base.floats(start, stop) + up[start:stop] @ down).view(np.uint8)

    return Stored("F32", base.shape, read)
