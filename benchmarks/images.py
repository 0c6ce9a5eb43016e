"""A vision-language model on real receipts, beside transformers with xgrammar and llama.cpp.

`tokens` compares greedy answers with those of transformers' `generate`. `records` fills four fields
of each receipt. All engines get the same weights, image size, prompt and schema.
"""

import argparse
import contextlib
import functools
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import PIL.Image
import torch
import transformers
from huggingface_hub import snapshot_download

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.engines import Run, local_server, over_http
from benchmarks.quantised import run
from benchmarks.report import print_machine, print_table
from tokenrail.documents.images import data_url

_FOLDER = SHARED / "data" / "labelled"
_QUESTION, _ANSWER_TOKENS = "What is the name of the shop, and what is the total?", 24
# Without it, a peer's record may never close.
_LONGEST_VALUE = 120
_FILES = ["*.json", "*.safetensors", "*.txt"]
Case = dict[str, Any]


def chat_about(case: Case, prompt: str) -> list[dict[str, Any]]:
    url = data_url(PIL.Image.open(_FOLDER / case["image"]).convert("RGB"), "png")
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
    return [{"role": "user", "content": parts}]


def schema_of(case: Case, **keywords: Any) -> dict[str, Any]:
    fields = {
        name: {"type": "string", "description": text} | keywords
        for name, text in case["fields"].items()
    }
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def request_for(case: Case) -> dict[str, Any]:
    listed = "\n".join(f"{name}: {text}" for name, text in case["fields"].items())
    chat = chat_about(case, f"Fill in these fields from the receipt, as JSON.\n{listed}")
    return {"messages": chat, "schema": schema_of(case, maxLength=_LONGEST_VALUE), "case": case}


def generator_of(folder: Path, dtype: str) -> tuple[Any, Callable[..., list[int]]]:
    """transformers' tokenizer, and a function that gives the tokens of its answer to a chat."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    def generate(chat: list[dict[str, Any]], **options: Any) -> list[int]:
        image, text = chat[0]["content"]
        own = [{"role": "user", "content": [{"type": "image", **image["image_url"]}, text]}]
        inputs = processor.apply_chat_template(
            own, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, **options)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    return processor.tokenizer, generate


@contextlib.contextmanager
def with_transformers(folder: Path, arguments: argparse.Namespace, dtype: str) -> Iterator[Run]:
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    tokenizer, generate = generator_of(folder, dtype)
    width = transformers.AutoConfig.from_pretrained(folder).get_text_config().vocab_size
    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width)
    )

    def answer(request: dict[str, Any]) -> str:
        masks = LogitsProcessor(compiler.compile_json_schema(request["schema"]))
        ids = generate(
            request["messages"], max_new_tokens=arguments.max_tokens, logits_processor=[masks]
        )
        return tokenizer.decode(ids, skip_special_tokens=True)

    yield lambda requests: list(map(answer, requests))


def gguf_files(folder: Path, source: Path) -> tuple[Path, Path]:
    """Convert the checkpoint to Q8_0, with llama.cpp's converter."""
    text, tower = folder / "gguf" / "model.gguf", folder / "gguf" / "mmproj-model.gguf"
    if not text.exists():
        text.parent.mkdir()
        convert = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", "q8_0"]
        run(*convert, "--outfile", text)
        run(*convert, "--mmproj", "--outfile", tower)
    return text, tower


@contextlib.contextmanager
def with_llama_cpp(folder: Path, arguments: argparse.Namespace, attention: str) -> Iterator[Run]:
    text, tower = gguf_files(folder, arguments.source)
    sizes = ["-np", arguments.batch, "-c", 2048 * arguments.batch, "-t", torch.get_num_threads()]
    command = [arguments.llama_server, "-m", text, "--mmproj", tower, "-fa", attention, *sizes]
    with local_server(list(map(str, command))) as address:
        yield over_http(address, arguments.batch, arguments)


@contextlib.contextmanager
def with_tokenrail(folder: Path, arguments: argparse.Namespace, is_gguf: bool) -> Iterator[Run]:
    llm = tokenrail.LLM(gguf_files(folder, arguments.source)[0] if is_gguf else folder)

    def answer(requests: list[dict[str, Any]]) -> list[str]:
        chats, schema = [each["messages"] for each in requests], requests[0]["schema"]
        results = llm.chat(chats, constraint=schema, temperature=0, max_tokens=arguments.max_tokens)
        return [result.outputs[0].text for result in results]

    yield answer


@contextlib.contextmanager
def with_extract(folder: Path, arguments: argparse.Namespace) -> Iterator[Run]:
    llm = tokenrail.LLM(folder, quantization="int8")

    def answer(requests: list[dict[str, Any]]) -> list[str]:
        paths = [_FOLDER / each["case"]["image"] for each in requests]
        schema = schema_of(requests[0]["case"], maxLength=_LONGEST_VALUE, **{"x-quote": True})
        return [output.text for output in llm.extract(paths, schema)]

    yield answer


ENGINES: dict[str, Any] = {
    "tokenrail, Q8_0": functools.partial(with_tokenrail, is_gguf=True),
    "tokenrail, float32": functools.partial(with_tokenrail, is_gguf=False),
    "tokenrail, extract": with_extract,
    "llama.cpp, Q8_0": functools.partial(with_llama_cpp, attention="on"),
    "llama.cpp, Q8_0, no flash attention": functools.partial(with_llama_cpp, attention="off"),
    "transformers + xgrammar, float32": functools.partial(with_transformers, dtype="float32"),
    "transformers + xgrammar, bfloat16": functools.partial(with_transformers, dtype="bfloat16"),
}


def _record_in(text: str, schema: dict[str, Any]) -> dict[str, str] | None:
    with contextlib.suppress(ValueError, jsonschema.ValidationError):
        jsonschema.validate(record := json.loads(text), schema)
        return record
    return None


def _bare(text: str) -> str:
    return "".join(text.casefold().split())


def records_row(
    name: str, folder: Path, cases: list[Case], spare: Case, arguments: Any
) -> list[Any]:
    """`spare` warms the engine up."""
    requests = list(map(request_for, cases))
    with ENGINES[name](folder, arguments) as answer:
        answer([request_for(spare)])
        began = time.perf_counter()
        texts = answer(requests)
        seconds = time.perf_counter() - began
    records = [_record_in(text, each["schema"]) for text, each in zip(texts, requests, strict=True)]
    is_right = [
        _bare((record or {}).get(field, "")) == _bare(value)
        for record, case in zip(records, cases, strict=True)
        for field, value in case["expected"].items()
    ]
    valid = f"{sum(each is not None for each in records)} of {len(cases)}"
    return [name, valid, f"{sum(is_right)} of {len(is_right)}", f"{len(cases) / seconds:.3f}"]


def same_tokens(folder: Path, cases: list[Case]) -> int:
    chats, (_, generate) = (
        [chat_about(case, _QUESTION) for case in cases],
        generator_of(folder, "float32"),
    )
    results = tokenrail.LLM(folder).chat(chats, temperature=0, max_tokens=_ANSWER_TOKENS)
    return sum(
        result.outputs[0].token_ids == generate(chat, max_new_tokens=_ANSWER_TOKENS)
        for chat, result in zip(chats, results, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tokens", "records"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--size", type=int, default=1024, help="of an image's longest edge")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--batch", type=int, default=8, help="of llama.cpp's server")
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--source", type=Path, help="the folder of llama.cpp's source")
    arguments = parser.parse_args()
    print_machine("transformers", "xgrammar")
    rows = read_cases(_FOLDER / "sroie.jsonl.gz")
    cases = [case for case in rows if case["split"] == arguments.split][: arguments.images]
    spare = next(case for case in rows if case["split"] != arguments.split)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(
            shutil.copytree(
                snapshot_download(arguments.model, allow_patterns=_FILES), name, dirs_exist_ok=True
            )
        )
        settings = json.loads((path := folder / "preprocessor_config.json").read_text())
        path.write_text(json.dumps(settings | {"size": {"longest_edge": arguments.size}}))
        if arguments.part == "tokens":
            return print(f"{same_tokens(folder, cases)} of {len(cases)} have transformers' tokens.")
        print_table(
            ["Engine", "Valid records", "Right fields", "Records per second"],
            (records_row(each, folder, cases, spare, arguments) for each in arguments.engines),
        )


if __name__ == "__main__":
    main()
