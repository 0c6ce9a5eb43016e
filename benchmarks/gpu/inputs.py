"""A model and a tokenizer of Llama 3 8B's sizes, made on the spot."""

import sysconfig
import unittest.mock
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import tokenrail
from benchmarks.data import CACHE, llama3_8b_config, read_cases

WORKLOAD = read_cases(Path(__file__).parents[2] / "tests" / "data" / "extraction.jsonl")
_VOCABULARY = 128_256
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tokenizer_folder() -> Path:
    """Byte-level BPE, trained on the workload and on the source of Python and transformers."""
    folder = CACHE / "trained-tokenizer"
    if not (folder / "tokenizer.json").exists():
        library, models = Path(sysconfig.get_path("stdlib")), Path(transformers.__file__).parent
        files = [*library.glob("*.py"), *library.glob("[a-r]*/*.py"), *models.glob("**/*.py")]
        texts = [path.read_text(errors="ignore") for path in sorted(files)]
        texts += [message["content"] for each in WORKLOAD for message in each["messages"]] * 20
        backend = tokenizers.ByteLevelBPETokenizer()
        specials = ["<|end|>", "<|start|>"]
        backend.train_from_iterator(texts, _VOCABULARY, 1, False, specials)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend._tokenizer,
            eos_token="<|end|>",
            pad_token="<|end|>",
            chat_template=_TEMPLATE,
        ).save_pretrained(folder)
    return folder


def random_model(device: torch.device, layers: int, tokenizer: Any) -> Any:
    torch.manual_seed(0)
    stop = tokenizer.eos_token_id
    config = llama3_8b_config(num_hidden_layers=layers, eos_token_id=stop, pad_token_id=stop)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()


def engine_for(model: Any, tokenizer: Any, **settings: Any) -> Any:
    """As if it were loaded by name, without 16 GB going to the disk and back."""
    with unittest.mock.patch("tokenrail.models.local.assembly.read_model", return_value=model):
        return tokenrail.LLM("random-8B", tokenizer=tokenizer, **settings)
