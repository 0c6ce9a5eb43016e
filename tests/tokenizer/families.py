"""Checkpoints laid out as GLM-5's and DeepSeek-V3.2's are, with GPT-2's vocabulary and tiny
weights."""

import json

import tokenizers
import transformers

from benchmarks.data import SHARED
from tests.support import GPT2, tiny_model

GLM_FACTS = SHARED / "facts" / "glm"
_GLM_SPECIAL = [
    "[MASK]",
    "[gMASK]",
    "[sMASK]",
    "<sop>",
    "<eop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
    "/nothink",
]
_GLM_MARKERS = [
    f"<{end}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for end in ("", "/")
]
GLM_STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
_DEEPSEEK_SPECIAL = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "｜DSML｜"]


def _make(folder, model_type, special, markers, stops, config):
    backend = tokenizers.Tokenizer.from_str(
        transformers.AutoTokenizer.from_pretrained(GPT2).backend_tokenizer.to_str()
    )
    backend.add_special_tokens(special)
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    stop_ids = list(map(backend.token_to_id, stops))
    tiny_model(
        model_type, vocab_size=backend.get_vocab_size() + 24, eos_token_id=stop_ids
    ).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": stops[0], "pad_token": stops[0], **config})
    )
    return folder


def make_folders(parent):
    quirks = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": _GLM_SPECIAL}
    glm = _make(parent / "glm", "glm_moe_dsa", _GLM_SPECIAL, _GLM_MARKERS, GLM_STOPS, quirks)
    if GLM_FACTS.is_dir():
        (glm / "chat_template.jinja").write_bytes((GLM_FACTS / "chat_template.jinja").read_bytes())
    markers = ["<think>", "</think>", "<｜User｜>", "<｜Assistant｜>"]
    config = {"tokenizer_class": "LlamaTokenizerFast"}
    deepseek = _make(
        parent / "deepseek",
        "deepseek_v32",
        _DEEPSEEK_SPECIAL,
        markers,
        _DEEPSEEK_SPECIAL[1:2],
        config,
    )
    return {"glm_moe_dsa": glm, "deepseek_v32": deepseek}
