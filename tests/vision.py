"""Tiny vision-language models with SmolVLM's tokenizer, and images for them."""

import base64
import io

import numpy as np
import PIL.Image
import torch
import transformers

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 8}
_TOWER |= {"num_attention_heads": 2, "image_size": 32, "initializer_range": 0.2}


def _processor(kind):
    if kind == "llava":
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_VLM)
        common = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template, "patch_size": 8}
        images = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
        )
        return transformers.LlavaProcessor(
            images,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            **common,
        )
    return transformers.AutoProcessor.from_pretrained(
        SMOL_VLM, size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, image_seq_len=4
    )


def save_tiny_vlm(kind, folder):
    """Return the model and its processor."""
    torch.manual_seed(0)
    processor = _processor(kind)
    text = _TEXT | {"vocab_size": len(processor.tokenizer), "pad_token_id": 2}
    own = {"scale_factor": 2, "pad_token_id": 2} if kind == "idefics3" else {}
    name = "image_token_id" if kind == "idefics3" else "image_token_index"
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=dict(_TOWER),
        **{name: processor.image_token_id},
        **own,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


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
