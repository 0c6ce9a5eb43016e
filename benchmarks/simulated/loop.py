"""The extraction workload on a simulated H100, with Llama 3's vocabulary.

The answers are those of SmolLM2-135M-Instruct under each request's schema, and the run without a
constraint replays the same ones. Each version of tokenrail runs in a process of its own.
"""

import argparse
import contextlib
import gc
import json
import tempfile
import time
from typing import Any, NamedTuple

import torch
import transformers

import tokenrail
from benchmarks.data import CACHE, EXTRACTION, SHARED, SMOL, llama3_folder, read_cases
from benchmarks.gpu.inputs import llama3_tokenizer
from benchmarks.report import print_machine, print_table
from benchmarks.simulated.device import Device, Script, simulated
from benchmarks.simulated.h100 import DEVICES
from benchmarks.versions import in_own_process

_MAX_TOKENS = 160
_AS_IN_MASKBENCH: dict[str, Any] = {"undeclared_keys": True, "whitespace": "spaced"}
Case = dict[str, Any]


class Measurement(NamedTuple):
    tokens_per_second: float
    # The processor time of all the host's threads, for each output token.
    host_seconds: float
    busy_share: float


def extraction_cases() -> list[Case]:
    """The workload's requests, each with a real model's `answer`."""
    cases = read_cases(EXTRACTION)
    if not (path := CACHE / "extraction-answers.json").exists():
        results = tokenrail.LLM(SMOL).chat(
            [case["messages"] for case in cases],
            constraint=[case["schema"] for case in cases],
            temperature=0,
            max_tokens=_MAX_TOKENS,
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps([result.outputs[0].text for result in results]))
    answers = json.loads(path.read_text())
    return [case | {"answer": answer} for case, answer in zip(cases, answers, strict=True)]


def maskbench_cases(count: int) -> list[Case]:
    """Requests that each have another real schema, with one of its valid documents as `answer`."""
    tokenizer, cases = tokenrail.load_tokenizer(llama3_folder()), []
    for case in read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz"):
        schema = tokenrail.JsonSchema(case["constraint"], **_AS_IN_MASKBENCH)
        for text in case["accept"][:1]:
            tokens = [*tokenizer.encode(text), tokenizer.stop_ids[0]]
            with contextlib.suppress(tokenrail.ConstraintError):
                is_short = len(tokens) < _MAX_TOKENS - 16
                matcher = is_short and tokenrail.compile_constraint(schema, tokenizer).matcher()
                if matcher and all(map(matcher.accept, tokens)):
                    messages = [{"role": "user", "content": "Write a document as JSON."}]
                    # Another version could not unpickle this one's constraint.
                    given = {"schema": case["constraint"], "options": _AS_IN_MASKBENCH}
                    cases.append({"messages": messages, "answer": text, **given})
    return cases[:: max(len(cases) // count, 1)][:count]


def numbered(cases: list[Case], first: int, count: int) -> list[Case]:
    """Go round the cases. Each prompt has a number, so that none is in the prefix cache."""
    made = []
    for number in range(first, first + count):
        case = cases[number % len(cases)]
        content = f"Request {number}. {case['messages'][0]['content']}"
        made.append(case | {"messages": [{"role": "user", "content": content}]})
    return made


def engine_for(batch: int) -> Any:
    """An `LLM` with Llama 3's vocabulary. Its own tiny model never runs."""
    tokenizer = llama3_tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=32_768,
        eos_token_id=tokenizer.eos_token_id,
        **sizes,
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        settings = {"backend": "pytorch", "max_batch_size": batch, "speculative": False}
        return tokenrail.LLM(folder, tokenizer=tokenizer, **settings)


def _constraint_of(case: Case) -> Any:
    if "options" in case:
        return tokenrail.JsonSchema(case["schema"], **case["options"])
    return case["schema"]


def run(llm: Any, requests: list[Case], is_constrained: bool, kind: str) -> Measurement:
    chats, tokenizer = [each["messages"] for each in requests], llm.tokenizer
    prompts = (
        tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
        for chat in chats
    )
    answers = [each["answer"] for each in requests]
    schemas = list(map(_constraint_of, requests)) if is_constrained else None
    script = Script(tokenizer, dict(zip(prompts, answers, strict=True)))
    with simulated(llm, script, device := Device(DEVICES[kind])):
        gc.collect()
        began, processor_began = time.perf_counter(), time.process_time()
        results = llm.chat(chats, constraint=schemas, temperature=0, max_tokens=_MAX_TOKENS)
        seconds, host = time.perf_counter() - began, time.process_time() - processor_began
        llm._engine.wait_for_step()
    assert [result.outputs[0].text for result in results] == answers
    # Every set-up is paid for the same tokens, however it spelled the answers.
    tokens = sum(len(tokenizer.encode(answer)) + 1 for answer in answers)
    host -= device.overhead_seconds
    return Measurement(tokens / seconds, host / tokens, device.busy_seconds / seconds)


def measure(cases: list[Case], batch: int, count: int, kind: str) -> dict[bool, Measurement]:
    """Time `count` requests with their constraints and without, after a warm-up on extraction."""
    torch.set_num_threads(1)
    llm, found = engine_for(batch), {}
    for is_constrained in (True, False):
        run(llm, numbered(extraction_cases(), 10**6, min(4 * batch, 64)), is_constrained, "ideal")
        found[is_constrained] = run(llm, numbered(cases, 0, count), is_constrained, kind)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--rounds", type=int, default=16, help="requests for each place")
    parser.add_argument("--device", choices=DEVICES, default="measured")
    parser.add_argument("--schemas", type=int, help="take so many of MaskBench, once each")
    parser.add_argument("--against", metavar="COMMIT", help="also run tokenrail as it was then")
    arguments = parser.parse_args()
    print_machine()
    cases = extraction_cases()
    if arguments.schemas:
        cases = maskbench_cases(arguments.schemas)

    def rows() -> Any:
        for batch in arguments.batch:
            count = len(cases) if arguments.schemas else arguments.rounds * batch
            for commit in [None, *filter(None, [arguments.against])]:
                found = in_own_process(commit, measure, cases, batch, count, arguments.device)
                with_it, without = found[True], found[False]
                yield (
                    commit or "now",
                    batch,
                    f"{with_it.host_seconds * 1e6:.1f} / {without.host_seconds * 1e6:.1f}",
                    f"{with_it.busy_share:.0%} / {without.busy_share:.0%}",
                    f"{with_it.tokens_per_second:,.0f} / {without.tokens_per_second:,.0f}",
                    f"{with_it.tokens_per_second / without.tokens_per_second:.2f}x",
                )

    print("Each pair is with a constraint and with none.\n")
    header = ["Version", "Batch", "Host, µs a token", "Device busy", "Tokens a second", "Speed-up"]
    print_table(header, rows())


if __name__ == "__main__":
    main()
