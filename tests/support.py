"""What the tests share: names, tiny models, and walking a text through a matcher."""

import csv
import functools
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tokenrail
from benchmarks.data import SHARED, read_cases
from tokenrail.tokenizer.bytewise import ByteTokenizer

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRAMMAR_BACKENDS = ["native", "xgrammar", "llguidance", "outlines"]
BYTES = ByteTokenizer()
EXTRACTION = read_cases(ROOT / "tests" / "data" / "extraction.jsonl")
COMMAND = [sys.executable, "-m", "tokenrail"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not beside the clone")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
# Triton's interpreter must be on before Triton is imported. So without a GPU, a file of kernel
# tests runs itself again: see `run_in_the_interpreter`.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
runs_kernels = pytest.mark.skipif(
    not (IS_INTERPRETED or torch.cuda.is_available()),
    reason="there is no CUDA GPU, so another test runs this one in Triton's interpreter",
)

_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_GROUPED = _SMALL | {"num_key_value_heads": 2, "head_dim": 32}
_SPARSE = _SMALL | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "index_head_dim": 16,
    # With few heads many keys score exactly 0, and which of those are chosen is arbitrary.
    "index_n_heads": 16,
    "index_topk": 24,
}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ARCHITECTURES = {
    "llama": _GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mistral": _GROUPED | {"sliding_window": 6},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _WINDOWED | {"attn_implementation": "eager"},
    "gemma3_text": _GROUPED | _WINDOWED,
    "glm_moe_dsa": _SPARSE,
    "deepseek_v32": _SPARSE,
    "axk2": _SPARSE,
    "deepseek_v3": {name: size for name, size in _SPARSE.items() if "index" not in name},
    "phi": _SMALL,
    "phi3": _SMALL | {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "olmo2": _SMALL,
    "granite": _SMALL | {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "mixtral": _GROUPED | _EXPERTS,
    "qwen2_moe": _GROUPED
    | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": _GROUPED | _WINDOWED | _EXPERTS,
    "gemma4_text": _GROUPED
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 49152, "sliding_window": 6}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_5_text": _GROUPED | {"layer_types": ["linear_attention", "full_attention"]} | _LINEAR,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_moe_text": _GROUPED
    | _LINEAR
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 64}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm2_moe": _GROUPED
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "falcon_mamba": {"hidden_size": 64, "num_hidden_layers": 2},
    "jamba": _SMALL
    | {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"num_experts": 4, "use_mamba_kernels": False},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4},
    "llama4_text": _GROUPED
    | _EXPERTS
    | {"intermediate_size_mlp": 96, "attention_chunk_size": 16, "no_rope_layers": [1, 0]},
    "deepseek_v4": _SMALL
    | {"head_dim": 32, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "sliding_window": 6}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["moe"] * 2}
    | {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 4}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 4}},
    "qwen4_text": _GROUPED
    | _LINEAR
    | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
    | {"indexer_head_dim": 32, "indexer_budget": 16},
}
RECURRENT = {"qwen3_5_text", "qwen3_5_moe_text", "lfm2", "lfm2_moe"}
RECURRENT |= {"mamba", "falcon_mamba", "jamba"}
# No packed runner can serve these.
PADDED = {"bloom", "mpt", "llama4_text", "deepseek_v4", "qwen4_text"}


def tiny_model(model_type="llama", seed=0, **overrides):
    """Random weights, wide enough apart that each token depends on its context."""
    torch.manual_seed(seed)
    common = {"vocab_size": 49152, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 2}
    common |= {"initializer_range": 0.2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(
        model_type, **ARCHITECTURES[model_type] | common | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def model_that_wishes(text, tokenizer):
    """It writes `text` as the assistant's turn as far as the masks let it, and then closes."""

    def forward(input_ids, **_):
        done = tokenizer.decode(input_ids[0]).rpartition("assistant\n")[2]
        logits = torch.zeros(1, 1, len(tokenizer))
        closers = [2, *tokenizer.encode('"'), *tokenizer.encode("}"), *tokenizer.encode("]")]
        logits[0, 0, closers] = torch.tensor([9.0, 8, 7, 6])
        if text.startswith(done):
            logits[0, 0, [*tokenizer.encode(text[len(done) :]), 2][0]] = 30
        return types.SimpleNamespace(logits=logits.expand(1, input_ids.shape[1], -1))

    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    model.forward = forward
    return model


def model_that_answers(answers_to, tokenizer):
    """`answers_to(prompt)` has each answer that it may give to a chat, with its probability."""

    def next_logits(ids):
        prompt, _, done = tokenizer.decode(ids).rpartition("assistant\n")
        chances = torch.full([len(tokenizer)], 1e-20)
        for answer, chance in answers_to(prompt).items():
            if answer.startswith(done):
                chances[[*tokenizer.encode(answer[len(done) :]), 2][0]] += chance
        return chances.log()

    def forward(input_ids, logits_to_keep, **_):
        ids = input_ids[0]
        rows = [next_logits(ids[: len(ids) - back]) for back in reversed(range(logits_to_keep))]
        return types.SimpleNamespace(logits=torch.stack(rows)[None])

    model = tiny_model("gpt2")
    model.forward = forward
    return model


def tokens_read(llm, monkeypatch):
    """A list that gets the length of each run of tokens that the model reads from now on."""
    read, queue = [], llm._engine.runner.queue
    monkeypatch.setattr(
        llm._engine.runner, "queue", lambda *work: read.append(len(work[1])) or queue(*work)
    )
    return read


@functools.cache
def _stock_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def save_checkpoint(model, folder):
    model.save_pretrained(folder)
    _stock_tokenizer().save_pretrained(folder)
    return str(folder)


def allowed_tokens(matcher, tokenizer):
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    matcher.fill_bitmask(bitmask, 0)
    return np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little"))


def walks(constraint, text, tokenizer=BYTES, backend="auto"):
    """Whether each token of `text`, and then the stop token, is in the mask and is accepted."""
    matcher = tokenrail.compile_constraint(constraint, tokenizer, grammar_backend=backend).matcher()
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    for token in [*tokenizer.encode(text), tokenizer.stop_ids[0]]:
        matcher.fill_bitmask(bitmask, 0)
        if not (int(bitmask[0, token >> 5]) >> (token & 31) & 1 and matcher.accept(token)):
            return False
    return True


def sample_text(compiled, tokenizer, random, limit=120):
    """A random text under the masks that leans towards closing, or None if it does not finish."""
    matcher, data = compiled.matcher(), b""
    closers = [token for text in '"]}),\n' for token in tokenizer.encode(text)]
    for _ in range(limit):
        allowed = allowed_tokens(matcher, tokenizer)
        ending = np.intersect1d(allowed, [*tokenizer.stop_ids, *closers])
        if not len(allowed):
            return None
        token = int(random.choice(ending if len(ending) and random.random() < 0.3 else allowed))
        if matcher.accept(token):
            if token in tokenizer.stop_ids:
                return data.decode()
            data += tokenizer.token_bytes[token]
    return None


def read_table(path):
    """Each row as a dict, by readers that are not tokenrail's."""
    import openpyxl
    import pyarrow.parquet

    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def with_python_path(folder):
    """The environment for a process that is to find packages in `folder` first."""
    folders = [str(folder), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def install(folder, *arguments):
    """Install packages into `folder`, for a process that gets it as its PYTHONPATH."""
    run_python(
        "-m", "uv", "pip", "install", "--python", sys.executable, "--target", folder, *arguments
    )


def run_in_the_interpreter(path, selection="not interpreter"):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    arguments = ["-q", "-p", "tests.kernels.quick_interpreter", path, "-k", selection]
    report = run_python("-m", "pytest", *arguments, env=environment, cwd=ROOT)
    assert " passed" in report
