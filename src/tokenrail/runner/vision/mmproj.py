"""Build a tower and a processor from llama.cpp's `mmproj` file, for SmolVLM and Gemma 3."""

import re
from typing import Any

import torch

from tokenrail.checkpoint.gguf_file import GgufFile
from tokenrail.errors import Unsuited
from tokenrail.runner.vision.loading import shrink_text_side
from tokenrail.tokenizer.gguf_vocabulary import read_tokenizer
from tokenrail.weights.stored import FLOAT_TYPES, in_file

# How a tensor's name in transformers ends, and what a GGUF file calls it.
_NAMES = {
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    r"layers\.(\d+)\.self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
    r"layers\.(\d+)\.layer_norm(1|2)": r"v.blk.\1.ln\2",
    r"layers\.(\d+)\.mlp\.fc1": r"v.blk.\1.ffn_up",
    r"layers\.(\d+)\.mlp\.fc2": r"v.blk.\1.ffn_down",
    r"post_layernorm": "v.post_ln",
    r"modality_projection\.proj": "mm.model.fc",
    r"mm_input_projection": "mm.input_projection",
    r"mm_soft_emb_norm": "mm.soft_emb_norm",
}
_GEMMA_MARKERS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
# Features replace the placeholder, so any token serves in a file that lacks the first.
_GEMMA_PLACEHOLDERS = ("<image_soft_token>", "<pad>")


class Projector:
    """An `mmproj` file, with the GGUF file of its text side."""

    def __init__(self, file: GgufFile, text: GgufFile) -> None:
        self._file, self._text = file, text
        self.model_type = file.get("clip.projector_type", str, "unknown")
        if self.model_type not in ("idefics3", "gemma3"):
            raise Unsuited(f"{file.path.name} is of the type {self.model_type}")
        self._size, self._patch = self._number("image_size"), self._number("patch_size")
        self._pooling = file.get("clip.vision.projector.scale_factor", int, 4)
        self._tokens = (self._size // self._patch // self._pooling) ** 2
        self.is_quantised = any(each.kind not in FLOAT_TYPES for each in file.tensors.values())

    def _number(self, key: str) -> int:
        return self._file.get(f"clip.vision.{key}", int)

    def processor(self) -> Any:
        import transformers

        backend, _ = read_tokenizer(self._text)
        colours = {
            key: self._file.get(f"clip.vision.{key}", list) for key in ("image_mean", "image_std")
        }
        if self.model_type == "idefics3":
            longest = self._file.get("clip.vision.preproc_image_size", int, self._size)
            images = transformers.Idefics3ImageProcessorPil(
                size={"longest_edge": longest},
                max_image_size={"longest_edge": self._size},
                **colours,
            )
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=self._tokens)
        known = (name for name in _GEMMA_PLACEHOLDERS if backend.token_to_id(name) is not None)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            extra_special_tokens=_GEMMA_MARKERS
            | {"image_token": next(known, _GEMMA_PLACEHOLDERS[0])},
        )
        square = {"height": self._size, "width": self._size}
        images = transformers.Gemma3ImageProcessorPil(size=square, **colours)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=self._tokens)

    def tower(self, processor: Any) -> Any:
        """The base model in float32, with none of the text side."""
        import accelerate
        import transformers

        # Older converters swapped the names of the MLP's two matrices, and its two sizes too.
        tensors = {name: in_file(*place) for name, place in self._file.tensors.items()}
        hidden, (rows, columns) = self._number("embedding_length"), self._shape_of_up()
        is_swapped = columns != hidden
        config = self._config(hidden, columns if is_swapped else rows)
        config.image_token_id = processor.tokenizer.convert_tokens_to_ids(
            getattr(processor.tokenizer, "image_token", processor.image_token)
        )
        with accelerate.init_empty_weights():
            base = transformers.AutoModel.from_config(config)
        weights = {}
        for key, empty in base.named_parameters():
            if (name := _gguf_name(key, is_swapped)) is None:
                weights[key] = torch.zeros(empty.shape)
            elif name not in tensors or tensors[name].shape != empty.shape:
                raise self._file.corrupt(f"its tensor {name} is missing or has the wrong shape")
            else:
                weights[key] = torch.from_numpy(tensors[name].floats().copy())
                # Gemma's norms add 1 themselves, which a GGUF file has added already.
                weights[key] -= float(name.startswith("mm.soft_emb_norm"))
        base.load_state_dict(weights, assign=True, strict=False)
        return base.eval()

    def _shape_of_up(self) -> tuple[int, ...]:
        if not (place := self._file.tensors.get("v.blk.0.ffn_up.weight")):
            raise self._file.corrupt("it has no tensor v.blk.0.ffn_up.weight")
        return place.shape

    def _config(self, hidden: int, intermediate: int) -> Any:
        import transformers

        vision = {
            "hidden_size": hidden,
            "intermediate_size": intermediate,
            "num_hidden_layers": self._number("block_count"),
            "num_attention_heads": self._number("attention.head_count"),
            "layer_norm_eps": self._file.get("clip.vision.attention.layer_norm_epsilon", float),
            "image_size": self._size,
            "patch_size": self._patch,
            "vision_use_head": False,
        }
        is_gemma = self.model_type == "gemma3"
        own = {"mm_tokens_per_image": self._tokens} if is_gemma else {"scale_factor": self._pooling}
        width = self._number("projection_dim")
        text = {"hidden_size": width, "num_attention_heads": 1, "num_key_value_heads": 1}
        config = transformers.AutoConfig.for_model(
            self.model_type, vision_config=vision, text_config=text, **own
        )
        shrink_text_side(config)
        return config


def _gguf_name(key: str, is_swapped: bool) -> str | None:
    """None for a tensor of the text side."""
    if is_swapped:
        key = re.sub(r"fc([12])", lambda match: f"fc{3 - int(match[1])}", key)
    for ending, name in _NAMES.items():
        if match := re.search(rf"{ending}[._](?P<part>weight|bias)$", key):
            return f"{match.expand(name)}.{match['part']}"
    return None
