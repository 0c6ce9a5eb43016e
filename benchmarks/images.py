"""Greedy answers about real receipts, beside transformers' `generate` on the same checkpoint."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import PIL.Image
import transformers

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_machine, print_table

_QUESTION = {"type": "text", "text": "What is the name of the shop, and what is the total?"}
_TOKENS = 24


def chats_of(count: int) -> list[list[dict[str, Any]]]:
    folder = SHARED / "data" / "labelled"
    cases = [case for case in read_cases(folder / "sroie.jsonl.gz") if case["split"] == "test"]
    images = [PIL.Image.open(folder / case["image"]).convert("RGB") for case in cases[:count]]
    return [
        [{"role": "user", "content": [{"type": "image", "image": each}, _QUESTION]}]
        for each in images
    ]


def of_transformers(model: Any, processor: Any, chat: list[dict[str, Any]]) -> list[int]:
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=_TOKENS)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--size", type=int, default=1024, help="of an image's longest edge")
    arguments = parser.parse_args()
    print_machine("transformers")
    size = {"longest_edge": arguments.size}
    processor = transformers.AutoProcessor.from_pretrained(arguments.model, size=size)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        arguments.model, dtype="float32"
    )
    chats, began = chats_of(arguments.images), time.perf_counter()
    expected = [of_transformers(model, processor, chat) for chat in chats]
    rows = [["transformers", len(chats), f"{(time.perf_counter() - began) / len(chats):.1f}"]]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        for quantization in (None, "int8"):
            llm = tokenrail.LLM(Path(folder), backend="cpu", quantization=quantization)
            # This loads the tower.
            llm.chat(chats[0], max_tokens=1)
            llm.reset_prefix_cache()
            began = time.perf_counter()
            results = [llm.chat(chat, temperature=0, max_tokens=_TOKENS)[0] for chat in chats]
            seconds = (time.perf_counter() - began) / len(chats)
            found = [result.outputs[0].token_ids for result in results]
            same = sum(ids == other for ids, other in zip(found, expected, strict=True))
            rows.append([f"tokenrail, {quantization or 'float32'}", same, f"{seconds:.1f}"])
    print_table(["Engine", "Answers with transformers' tokens", "Seconds an image"], rows)


if __name__ == "__main__":
    main()
