"""Write a model of GLM-5's architecture, with 100M random weights, and a config file for it."""

import argparse
import json
from pathlib import Path

import tokenizers
import transformers

from benchmarks.data import SHARED, SMOL

_FACTS = SHARED / "facts" / "glm"
_STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
_SPECIAL = ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>", *_STOPS]
_MARKERS = ("think", "tool_call", "tool_response", "arg_key", "arg_value")
_SIZES = {
    "num_hidden_layers": 8,
    "first_k_dense_replace": 1,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "moe_intermediate_size": 128,
    "n_routed_experts": 28,
    "num_experts_per_tok": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 192,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "index_n_heads": 8,
    "index_head_dim": 32,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    backend = transformers.AutoTokenizer.from_pretrained(SMOL).backend_tokenizer
    backend.add_special_tokens(_SPECIAL)
    markers = [f"<{end}{name}>" for name in _MARKERS for end in ("", "/")]
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    stop_ids = [backend.token_to_id(stop) for stop in _STOPS]
    config = transformers.AutoConfig.for_model(
        "glm_moe_dsa", vocab_size=backend.get_vocab_size(), eos_token_id=stop_ids, **_SIZES
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _STOPS[0]}))
    # Random weights would spend the whole budget on thinking.
    template = "{% set enable_thinking = false %}" + (_FACTS / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    settings = {"model": str(folder), "custom_tokenizer": "glm_moe_dsa"}
    (folder / "tokenrail.yaml").write_text(json.dumps(settings))
    print(f"{model.num_parameters():,} weights, and {folder / 'tokenrail.yaml'}")


if __name__ == "__main__":
    main()
