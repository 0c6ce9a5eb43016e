"""The benchmarks' inputs: the shared cases, and Llama 3's vocabulary."""

import gzip
import json
import pydoc_data.topics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import tokenrail

SHARED = Path(__file__).resolve().parents[2] / "shared"
EXTRACTION = Path(__file__).resolve().parents[1] / "tests" / "data" / "extraction.jsonl"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(tempfile.gettempdir(), "tokenrail-benchmarks")
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KINDS = {
    "json": tokenrail.JsonSchema,
    "regex": tokenrail.Regex,
    "choice": tokenrail.Choice,
    "ebnf": tokenrail.Grammar,
}


def read_cases(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def public_text() -> str:
    """Python's language reference, which ships with it, without its indentation."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(" ".join(each.split()) for each in paragraphs))


def constraint_of(case: dict[str, Any], **options: Any) -> Any:
    return _KINDS[case["kind"]](case["constraint"], **options)


def save_random_model(folder: str) -> str:
    """A tiny Llama with random weights, and SmolLM2's tokenizer."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=49152, max_position_embeddings=32768, num_hidden_layers=1, **sizes
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def llama3_ranks() -> Path:
    """The tiktoken rank file in Meta's `llama-models` wheel."""
    path = CACHE / "tokenizer.model"
    if not path.exists():
        download = ["download", "--quiet", "--no-deps", "--dest", str(CACHE), "llama-models"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(CACHE.glob("llama_models-*.whl"))) as wheel:
            path.write_bytes(wheel.read("llama_models/llama3/tokenizer.model"))
    return path


def llama3_folder() -> Path:
    """A tokenizer of 128,256 tokens, saved as transformers saves one."""
    folder = CACHE / "llama3"
    if not (folder / "tokenizer.json").exists():
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import TikTokenConverter

        backend = TikTokenConverter(str(llama3_ranks()), pattern=_SPLIT_PATTERN).converted()
        backend.add_special_tokens([f"<|special_{index}|>" for index in range(256)])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|special_1|>")
        tokenizer.save_pretrained(folder)
    return folder


def llama3_8b_config(**overrides: Any) -> Any:
    import transformers

    shape = {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32_768,
    }
    return transformers.LlamaConfig(**shape | overrides)
