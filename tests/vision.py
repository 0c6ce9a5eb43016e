"""Tiny vision-language models with SmolVLM's tokenizer, and images for them."""

import base64
import copy
import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from tests.support import ARCHITECTURES
from tokenrail.runner.vision.loading import for_images_alone

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 8}
_TOWER |= {"num_attention_heads": 2, "initializer_range": 0.2}
_SQUARE = _TOWER | {"image_size": 32}
_QWEN = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
_QWEN3 = _QWEN | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
_QWEN3 |= {"num_position_embeddings": 16}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 2, 2]}
}
_OF_QWEN = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_OF_QWEN |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_OF_GEMMA = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
_OF_GEMMA |= {"audio": "<audio>", "boa": "<start_of_audio>", "eoa": "<end_of_audio>"}
_OF_PIXTRAL = {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"}
_OF_LFM2 = {"image_start": "<|image_start|>", "image_end": "<|image_end|>", "image": "<image>"}
_OF_LFM2 |= {"image_thumbnail": "<|img_thumbnail|>"}
# Each family's text side, what its config changes in that, and its tower.
FAMILIES = {
    "idefics3": ("llama", {}, _SQUARE),
    "llava": ("llama", {}, _SQUARE),
    "qwen2_vl": ("qwen2", _MROPE, _QWEN | {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": ("qwen2", _MROPE, _QWEN3 | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (
        "qwen3",
        _MROPE | {"num_hidden_layers": 3},
        _QWEN3 | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": ("qwen3_5_text", _MROPE | {"partial_rotary_factor": 1.0}, _QWEN3),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
        _SQUARE | {"vision_use_head": False},
    ),
    "gemma4": (
        "gemma4_text",
        {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 49_300}
        | {"hidden_size_per_layer_input": 32},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2},
    ),
    "mistral3": ("mistral", {}, _TOWER | {"image_size": 64, "head_dim": 16}),
    "lfm2_vl": ("lfm2", {}, _TOWER | {"num_patches": 16, "vision_use_head": False}),
    # tokenrail knows nothing of this one.
    "llava_next": ("llama", {}, _SQUARE),
}
# transformers has no processor for these that works with Pillow alone.
_NEED_TORCHVISION = ("mistral3", "lfm2_vl")
_GRIDS = [[32, 64], [64, 32], [64, 64]]


def _tokenizer(marker="<image>", **tokens):
    named = {f"{role}_token": name for role, name in tokens.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_VLM, extra_special_tokens=named)
    tokenizer.chat_template = tokenizer.chat_template.replace("<image>", marker)
    return {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}


def _processor(kind):
    if kind.startswith("llava"):
        sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        own = {"patch_size": 8, "num_additional_image_tokens": 1} | _tokenizer()
        own |= {"vision_feature_select_strategy": "default"}
        if kind == "llava":
            return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**sizes), **own)
        images = transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=_GRIDS, **sizes)
        return transformers.LlavaNextProcessor(images, **own)
    if kind.startswith("qwen"):
        size = {"shortest_edge": 64, "longest_edge": 1500}
        processor = getattr(transformers, f"Qwen{3 if '3' in kind else 2}VLProcessor")
        return _without_video(
            processor,
            image_processor=transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size),
            **_tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **_OF_QWEN),
        )
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        parts = _tokenizer("<start_of_image>", **_OF_GEMMA)
        return transformers.Gemma3Processor(images, image_seq_length=16, **parts)
    if kind == "gemma4":
        return _without_video(
            transformers.Gemma4Processor,
            feature_extractor=None,
            image_processor=transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70),
            **_tokenizer("<image_soft_token>", **_OF_GEMMA),
        )
    if kind == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
        parts = _tokenizer("[IMG]", **_OF_PIXTRAL)
        return transformers.PixtralProcessor(images, patch_size=8, spatial_merge_size=2, **parts)
    if kind == "lfm2_vl":
        sizes = {"min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 4, "tile_size": 32}
        images = transformers.Lfm2VlImageProcessor(encoder_patch_size=8, **sizes)
        return transformers.Lfm2VlProcessor(images, **_tokenizer(**_OF_LFM2))
    return transformers.AutoProcessor.from_pretrained(
        SMOL_VLM, size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, image_seq_len=4
    )


def _without_video(kind, **parts):
    """The class for videos needs torchvision."""
    processor = for_images_alone(kind)(video_processor=None, **parts)
    type(processor).get_attributes = lambda *_: ["image_processor", "tokenizer"]
    return processor


def tiny_vlm(kind):
    """Return the model and its processor."""
    if kind in _NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    torch.manual_seed(0)
    processor, (text_type, changes, tower) = _processor(kind), FAMILIES[kind]
    tokenizer = processor.tokenizer
    text = ARCHITECTURES[text_type] | {"vocab_size": 49_300, "pad_token_id": 2, "head_dim": 16}
    text |= {
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | copy.deepcopy(changes)
    own = {
        "idefics3": {"scale_factor": 2, "pad_token_id": 2},
        "gemma3": {"mm_tokens_per_image": 16},
        "lfm2_vl": {"projector_hidden_size": 32},
        "llava_next": {"image_grid_pinpoints": _GRIDS},
    }.get(kind, {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(tower), tie_word_embeddings=False, **own
    )
    placeholder = getattr(tokenizer, "image_token", processor.image_token)
    config.image_token_id = tokenizer.convert_tokens_to_ids(placeholder)
    if kind == "gemma4":
        config.video_token_id, config.audio_token_id = 49_298, 49_299
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    # Gemma's projection starts at zero, and most norms at one.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model, processor


def save_tiny_vlm(kind, folder):
    model, processor = tiny_vlm(kind)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # With torchvision at hand, transformers loads another class, which resizes a little otherwise.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return model, processor


def own_logprobs(model, processor, chat, result):
    """What the model's own forward pass gives for a result's tokens, after its own prompt."""
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert result.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
    ids = result.outputs[0].token_ids
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids)))
    whole = torch.tensor([result.prompt_token_ids + ids], device=model.device)
    with torch.no_grad():
        logits = model(whole, **inputs.to(model.device), logits_to_keep=len(ids) + 1).logits[0]
    return logits[:-1].log_softmax(1)[range(len(ids)), ids].tolist()


def noise(seed, size=(50, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]
