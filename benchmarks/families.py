"""Each family of the fused kernels, with random weights, through llama.cpp's own converter.

`agreement` compares tiny models with transformers and with llama-perplexity. `write` makes Q4_K_M
files of real shapes, for `benchmarks.quantised speed`.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import tokenrail
from benchmarks import quantised
from benchmarks.data import SMOL
from benchmarks.report import print_machine, print_table

# Every model gets SmolLM2's vocabulary, which the converter would take for another. In the large
# files Qwen3.5's matrices stay apart, as ik_llama.cpp cannot read them joined.
_CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
from conversion.gemma import Gemma4Model
TextModel.get_vocab_base_pre = lambda *_: "smollm"
Gemma4Model.set_vocab = Gemma4Model._set_vocab_gpt2
if "bf16" in sys.argv:
    from conversion.qwen import Qwen3_5TextModel
    Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""
_TINY = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_TINY |= {"initializer_range": 0.05, "tie_word_embeddings": False, "max_position_embeddings": 2048}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "tie_word_embeddings": True}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
_GEMMA4 |= {"global_head_dim": 128, "final_logit_softcapping": 30.0, "tie_word_embeddings": True}
_STRETCHED = {"factor": 16.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TINY: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3, scaled RoPE": ("llama", {"rope_parameters": _LLAMA3}),
    "Qwen3, YaRN": ("qwen3", {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "Granite": ("granite", {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}),
    "Mixtral": ("mixtral", {"num_local_experts": 8}),
    "Qwen3 with experts": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gpt-oss, YaRN": ("gpt_oss", {"num_local_experts": 8, "max_position_embeddings": 131072}),
    "Qwen3.5": ("qwen3_5_text", _DELTA),
    "Qwen3.5 with experts": ("qwen3_5_moe_text", _DELTA | _EXPERTS),
    "LFM2": ("lfm2", _LFM2),
    "LFM2 with experts": ("lfm2_moe", _LFM2 | _EXPERTS),
    "Gemma 4": (
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 64},
    ),
    "Gemma 4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"hidden_size_per_layer_input": 0, "top_k_experts": 2, **_EXPERTS},
    ),
}
REAL: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        | {"tie_word_embeddings": True},
    ),
    "LFM2-1.2B": (
        "lfm2",
        {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    # The shape of OLMoE-1B-7B, in Qwen3's architecture.
    "Experts-7B-A1B": (
        "qwen3_moe",
        {"vocab_size": 50304, "num_hidden_layers": 16, "head_dim": 128, "norm_topk_prob": True}
        | {"num_attention_heads": 16, "num_key_value_heads": 16}
        | {"num_experts": 64, "moe_intermediate_size": 1024},
    ),
}


def _config(model_type: str, settings: dict[str, Any]) -> Any:
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return transformers.AutoConfig.for_model(model_type, **ids | settings)


def convert(folder: Path, kind: str, arguments: argparse.Namespace) -> Path:
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    out, config = folder / "floats.gguf", json.loads((folder / "config.json").read_text())
    flags = ["--outtype", kind, "--outfile", out]
    flags += ["--no-mtp"] if config["model_type"].startswith("qwen3_5") else []
    quantised.run(sys.executable, "-c", _CONVERT, arguments.source, folder, *flags)
    return out


def quantise(path: Path, out: Path, kind: str, arguments: argparse.Namespace) -> Path:
    quantised.run(arguments.tools / "llama-quantize", path, out, kind, torch.get_num_threads())
    return out


def largest_error(name: Path, model: Any) -> float:
    """Of any logit, over passes in which sequences add one token or several, and go back."""
    runner = tokenrail.LLM(name, tokenizer=SMOL, backend="cpu")._engine.runner
    chance, largest = random.Random(0), 0.0
    texts = [[chance.randrange(3, 9000) for _ in range(count)] for count in (2, 17, 200)]
    slots = [runner.open(text) for text in texts]
    for _ in range(5):
        for slot, text in zip(slots, texts, strict=True):
            runner.rewind(slot, kept := len(text) - chance.choice([0, 0, 1, 2]))
            text[kept:] = [chance.randrange(3, 9000) for _ in range(chance.choice([1, 2, 5]))]
            runner.queue(slot, text[len(slot.tokens) :], [len(text) - 1])
        with torch.no_grad():
            expected = [model(torch.tensor([text]), logits_to_keep=1).logits[0] for text in texts]
        largest = max(largest, float((runner.run() - torch.cat(expected)).abs().max()))
    return largest


def agreement_row(name: str, arguments: argparse.Namespace) -> list[str]:
    torch.manual_seed(0)
    model_type, settings = TINY[name]
    model = transformers.AutoModelForCausalLM.from_config(_config(model_type, _TINY | settings))
    for key, tensor in model.eval().state_dict().items():
        if tensor.ndim == 1 or key.endswith("_bias"):
            tensor += 0.1 * torch.randn_like(tensor)
        # Gemma 4 does not scale its scores, so a trained one has small weights here.
        if model_type == "gemma4_text" and key.endswith("k_norm.weight"):
            tensor *= 0.125
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        floats = convert(Path(folder), "f32", arguments)
        errors = [f"{largest_error(each, model):.0e}" for each in (Path(folder), floats)]
        kind = "MXFP4_MOE" if model_type == "gpt_oss" else "Q4_K_M"
        small = quantise(floats, Path(folder, f"{kind}.gguf"), kind, arguments)
        return [name, *errors, *quantised.perplexity_row(small, arguments)]


def write_real(name: str, arguments: argparse.Namespace) -> None:
    """Write the checkpoint a tensor at a time, as all of it may not fit into memory."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config := _config(*REAL[name]))
    config.architectures, files = [type(model).__name__], {}
    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
        config.save_pretrained(folder)
        for index, (key, tensor) in enumerate(model.named_parameters()):
            values = torch.randn(tensor.shape) * 0.02 + (tensor.ndim == 1)
            files[key] = f"model-{index}.safetensors"
            safetensors.torch.save_file({key: values.bfloat16()}, Path(folder, files[key]))
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        floats = convert(Path(folder), "bf16", arguments)
        quantise(floats, arguments.out / f"{name}.gguf", "Q4_K_M", arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["agreement", "write"])
    parser.add_argument("names", nargs="*", help="of the models; all by default")
    parser.add_argument("--tools", type=Path, required=True, help="llama.cpp's programs")
    parser.add_argument("--source", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, for the perplexity")
    arguments = parser.parse_intermixed_args()
    if arguments.part == "write":
        for name in arguments.names or REAL:
            write_real(name, arguments)
        return
    print_machine("transformers")
    header = ["Family", "Largest error, safetensors", "GGUF", *quantised.PERPLEXITY_HEADER]
    print_table(header, (agreement_row(name, arguments) for name in arguments.names or TINY))


if __name__ == "__main__":
    main()
