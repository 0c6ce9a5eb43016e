"""The GPU benchmark's inputs: a random model of Llama 3 8B's sizes, and extraction requests."""

import json
import unittest.mock
from typing import Any, NamedTuple

import torch
import transformers

import tokenrail
from benchmarks.data import EXTRACTION, llama3_8b_config, llama3_folder, read_cases

_WORKLOAD = read_cases(EXTRACTION)
_START, _END = "<|special_0|>", "<|special_1|>"
_TEMPLATE = (
    f"{{% for m in messages %}}{_START}{{{{ m.role }}}}\n{{{{ m.content }}}}{_END}\n{{% endfor %}}"
    f"{{% if add_generation_prompt %}}{_START}assistant\n{{% endif %}}"
)


class Request(NamedTuple):
    messages: list[dict[str, str]]
    schema: dict[str, Any]
    answer: str


def requests(count: int) -> list[Request]:
    """Go round the extraction workload. Each text has a number, so that no two are the same."""
    made = []
    for number in range(count):
        case = _WORKLOAD[number % len(_WORKLOAD)]
        content = f"Request {number}. {case['messages'][0]['content']}"
        messages = [{"role": "user", "content": content}]
        made.append(Request(messages, case["schema"], json.dumps(case["expected"])))
    return made


def llama3_tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        llama3_folder(), padding_side="left", pad_token=_END, chat_template=_TEMPLATE
    )


def random_model(device: torch.device, tokenizer: Any, **sizes: int) -> Any:
    torch.manual_seed(0)
    stop = tokenizer.eos_token_id
    config = llama3_8b_config(**sizes, eos_token_id=stop, pad_token_id=stop)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()


def engine_for(model: Any, tokenizer: Any, **settings: Any) -> Any:
    """Make an `LLM` as if the model were loaded by name, without 16 GB going to disk and back."""
    with unittest.mock.patch("tokenrail.models.local.assembly.read_model", return_value=model):
        return tokenrail.LLM("random-8B", tokenizer=tokenizer, max_seq_len=256, **settings)
