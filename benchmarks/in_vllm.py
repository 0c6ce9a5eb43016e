"""tokenrail beside vLLM's own back ends. Run it in the environment of `make test-engines`."""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
import unittest.mock
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jsonschema
import transformers

from benchmarks.data import EXTRACTION, SHARED, SMOL, llama3_folder, read_cases
from benchmarks.extraction import is_same, record_of
from benchmarks.report import print_machine, print_table

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
SETTINGS = {"enforce_eager": True, "dtype": "float32", "max_model_len": 2048}
SWITCH = {"additional_config": {"tokenrail": {}}}
BACKENDS = {"tokenrail": SWITCH} | {
    name: {"structured_outputs_config": {"backend": name}} for name in ("xgrammar", "guidance")
}
_SLACK, _SCHEMAS, _BATCH, _STEPS = 16, 200, 256, 100


@contextlib.contextmanager
def running(model: str, **settings: Any) -> Iterator[Any]:
    os.environ.update(ENVIRONMENT)
    import vllm

    llm = vllm.LLM(model, **SETTINGS | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _params(schema: Any, budget: int, **options: Any) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    given = StructuredOutputsParams(json=json.dumps(schema))
    return SamplingParams(max_tokens=budget, structured_outputs=given, **options)


def records(llm: Any, requests: list[Any], budget: int) -> list[str]:
    llm.reset_prefix_cache()
    params = [_params(each["schema"], budget, temperature=0) for each in requests]
    results = llm.chat([each["messages"] for each in requests], params, use_tqdm=False)
    return [result.outputs[0].text for result in results]


def extraction_row(name: str) -> list[object]:
    requests, row = read_cases(EXTRACTION), [name]
    with running(SMOL, **BACKENDS[name]) as llm:
        for budget in (48, 160, 160):
            began = time.perf_counter()
            texts = records(llm, requests, budget)
            seconds = time.perf_counter() - began
            found = [record_of(t, each["schema"]) for t, each in zip(texts, requests, strict=True)]
            valid = sum(record is not None for record in found)
            row.append(valid if budget == 48 else valid / seconds)
    right = statistics.mean(
        is_same((record or {}).get(key), expected)
        for record, each in zip(found, requests, strict=True)
        for key, expected in each["expected"].items()
    )
    return [*row[:2], valid, f"{max(row[2:]):.2f}", f"{right:.1%}"]


def _is_valid(text: str, schema: Any) -> bool:
    try:
        return jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def schemas_row(name: str) -> list[object]:
    cases = [c for c in read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz") if c["accept"]]
    cases = cases[:: len(cases) // _SCHEMAS][:_SCHEMAS]
    tokenizer, verdicts = transformers.AutoTokenizer.from_pretrained(SMOL), []
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), max_position_embeddings=8192, num_hidden_layers=1, **sizes
        )
        transformers.set_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with running(folder, max_model_len=8192, **BACKENDS[name]) as llm:
            engine, began = llm.llm_engine, time.perf_counter()
            asked = {}
            for index, case in enumerate(cases):
                budget = min(len(tokenizer.encode(text)) for text in case["accept"]) + _SLACK
                try:
                    engine.add_request(str(index), "x", _params(case["constraint"], budget, seed=0))
                    asked[str(index)] = case["constraint"]
                except Exception:
                    continue
            while engine.has_unfinished_requests():
                done = (result for result in engine.step() if result.finished)
                verdicts += [_is_valid(r.outputs[0].text, asked[r.request_id]) for r in done]
            seconds = time.perf_counter() - began
    return [
        name,
        sum(verdicts),
        len(verdicts) - sum(verdicts),
        len(cases) - len(asked),
        f"{seconds:.0f}",
    ]


def _manager(name: str, tokenizer: Any) -> Any:
    """vLLM's own manager, with no model beneath it."""
    from vllm.config import StructuredOutputsConfig
    from vllm.plugins import load_general_plugins
    from vllm.v1 import structured_output

    load_general_plugins()
    model = SimpleNamespace(max_model_len=8192, skip_tokenizer_init=False, is_diffusion=False)
    model.get_vocab_size, model.try_get_generation_config = lambda: len(tokenizer), dict
    model.hf_config = transformers.LlamaConfig()
    config = SimpleNamespace(
        additional_config=BACKENDS[name].get("additional_config", {}),
        model_config=model,
        structured_outputs_config=StructuredOutputsConfig(),
        speculative_config=None,
        num_speculative_tokens=0,
        scheduler_config=SimpleNamespace(max_num_seqs=_BATCH),
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
    )
    with unittest.mock.patch.object(
        structured_output, "cached_tokenizer_from_config", return_value=tokenizer
    ):
        return structured_output.StructuredOutputManager(config)


def masks_row(name: str, budget: int) -> list[object]:
    """Each request writes its expected record, and another takes its place when it is done."""
    from vllm.v1.request import Request

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama3_folder())
    manager, cases = _manager(name, tokenizer), read_cases(EXTRACTION)

    def start(index: int) -> tuple[Any, list[int]]:
        case = cases[index % len(cases)]
        params = _params(case["schema"], budget)
        params.update_from_generation_config({}, tokenizer.eos_token_id)
        params.structured_outputs._backend = name
        manager.grammar_init(request := Request(str(index), [5], params, None))
        while request.structured_output_request.grammar is None:
            time.sleep(0.0001)
        return request, [*tokenizer.encode(json.dumps(case["expected"])), tokenizer.eos_token_id]

    batch, fills, accepts = [start(index) for index in range(_BATCH)], [], []
    for _ in range(_STEPS):
        requests = {request.request_id: request for request, _ in batch}
        began = time.perf_counter()
        manager.grammar_bitmask(requests, list(requests), {})
        fills.append(time.perf_counter() - began)
        taken = [manager.accept_tokens(request, [rest.pop(0)]) for request, rest in batch]
        accepts.append(time.perf_counter() - began - fills[-1])
        assert all(taken)
        batch = [each if each[1] else start(index) for index, each in enumerate(batch)]
    figures = (
        statistics.mean(fills),
        statistics.median(fills),
        max(fills),
        statistics.mean(accepts),
    )
    return [name, budget, *(f"{seconds * 1000:.1f}" for seconds in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["extraction", "schemas", "masks"])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--budgets", type=int, nargs="+", default=[160, 1024], help="for masks")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if arguments.part == "extraction":
        header = ["Back end", "Valid at 48", "Valid at 160", "Per second at 160", "Right fields"]
        rows = [*map(extraction_row, arguments.backends)]
    elif arguments.part == "schemas":
        header = ["Back end", "Valid", "Invalid", "Refused", "Seconds"]
        rows = [*map(schemas_row, arguments.backends)]
    else:
        header = ["Back end", "Budget", "Masks, mean (ms)", "Median", "Slowest", "Accepting (ms)"]
        rows = [
            masks_row(name, budget) for name in arguments.backends for budget in arguments.budgets
        ]
    print_machine("xgrammar", "llguidance")
    print_table(header, rows)


if __name__ == "__main__":
    main()
