"""The engines of the extraction benchmark. Each gives a function from requests to texts."""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import torch
import yaml

import tokenrail

Run = Callable[[list[dict[str, Any]]], list[str]]
_LLAMA_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3"
_IK_LOOKUP = "--run-time-repack --spec-type ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3"


@contextlib.contextmanager
def run_tokenrail(
    batch: int, arguments: argparse.Namespace, whitespace: str | None = None, **settings: Any
) -> Iterator[Run]:
    given = yaml.safe_load(arguments.config.read_text()) if arguments.config else {}
    defaults = {"model": arguments.gguf or arguments.model, "max_batch_size": batch}
    llm = tokenrail.LLM.from_config(defaults | given | settings)

    def run(requests: list[dict[str, Any]]) -> list[str]:
        results = llm.chat(
            [request["messages"] for request in requests],
            constraint=[tokenrail.JsonSchema(r["schema"], whitespace=whitespace) for r in requests],
            temperature=0,
            max_tokens=arguments.max_tokens,
        )
        return [result.outputs[0].text for result in results]

    yield run


@contextlib.contextmanager
def run_transformers(
    batch: int, arguments: argparse.Namespace, any_whitespace: bool, shares_prefix: bool = False
) -> Iterator[Run]:
    import transformers
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32").to(
        device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(info)

    def run(requests: list[dict[str, Any]]) -> list[str]:
        texts = []
        for start in range(0, len(requests), batch):
            chunk = requests[start : start + batch]
            grammars = [
                compiler.compile_json_schema(r["schema"], any_whitespace=any_whitespace)
                for r in chunk
            ]
            inputs = tokenizer.apply_chat_template(
                [request["messages"] for request in chunk],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            ).to(device)
            if shares_prefix:
                inputs = _with_prefix_read(model, inputs)
            ids = model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=arguments.max_tokens,
                logits_processor=[LogitsProcessor(grammars)],
            )
            texts += tokenizer.batch_decode(
                ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        return texts

    yield run


@torch.no_grad()
def _with_prefix_read(model: Any, inputs: Any) -> dict[str, Any]:
    """Read the prompts' common start once. The padding moves from before it to after it."""
    ids, mask = inputs["input_ids"].clone(), inputs["attention_mask"].clone()
    padding = (mask == 0).sum(1).tolist()
    prompts = [row[skipped:].tolist() for row, skipped in zip(ids, padding, strict=True)]
    is_common = [len(set(column)) == 1 for column in zip(*prompts, strict=False)]
    length = [*is_common[:-1], False].index(False)
    for row, skipped in enumerate(padding):
        for tensor in (ids, mask):
            tensor[row, : skipped + length] = tensor[row, : skipped + length].roll(length)
    cache = model(ids[:1, :length], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(ids))
    return {"input_ids": ids, "attention_mask": mask, "past_key_values": cache}


@contextlib.contextmanager
def local_server(command: list[str]) -> Iterator[str]:
    """Start `command` on a free port, and give its address once /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health"):
                    break
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


def over_http(address: str, clients: int, arguments: argparse.Namespace) -> Run:
    def ask(request: dict[str, Any]) -> str:
        body = {
            "model": arguments.model,
            "messages": request["messages"],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "record", "schema": request["schema"]},
            },
            "temperature": 0,
            "max_tokens": arguments.max_tokens,
        }
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(
            f"{address}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(post) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    def run(requests: list[dict[str, Any]]) -> list[str]:
        with concurrent.futures.ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, requests))

    return run


@contextlib.contextmanager
def run_llama_server(
    batch: int, arguments: argparse.Namespace, program: str, flags: str
) -> Iterator[Run]:
    """Run the server of llama.cpp, or of its fork ik_llama.cpp."""
    context = batch * (512 + arguments.document_tokens * 5 // 4)
    sizes = ["-np", str(batch), "-c", str(context), "-t", str(torch.get_num_threads())]
    with local_server([program, "-m", arguments.gguf, *sizes, *flags.split()]) as address:
        yield over_http(address, batch, arguments)


def run_llama_cpp(batch: int, arguments: argparse.Namespace, flags: str = "") -> Any:
    flags = f"{flags} {arguments.llama_flags}"
    return run_llama_server(batch, arguments, arguments.llama_server, flags)


def run_ik_llama_cpp(batch: int, arguments: argparse.Namespace, flags: str = "") -> Any:
    flags = f"--log-disable {flags} {arguments.ik_flags}"
    return run_llama_server(batch, arguments, arguments.ik_server, flags)


@contextlib.contextmanager
def run_openvino(batch: int, arguments: argparse.Namespace) -> Iterator[Run]:
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.enable_prefix_caching = batch, True
    scheduler.max_num_batched_tokens = 512
    properties = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    properties |= json.loads(arguments.openvino_properties)
    pipeline = genai.ContinuousBatchingPipeline(arguments.gguf, scheduler, "CPU", properties)
    tokenizer = pipeline.get_tokenizer()

    def config_of(request: dict[str, Any]) -> Any:
        schema = genai.StructuredOutputConfig(json_schema=json.dumps(request["schema"]))
        return genai.GenerationConfig(
            max_new_tokens=arguments.max_tokens,
            apply_chat_template=False,
            structured_output_config=schema,
        )

    def run(requests: list[dict[str, Any]]) -> list[str]:
        # It would otherwise read the prompts of a batch of one together.
        groups = [[each] for each in requests] if batch == 1 else [requests]
        return [
            result.m_generation_ids[0]
            for group in groups
            for result in pipeline.generate(
                [tokenizer.apply_chat_template(each["messages"], True) for each in group],
                [config_of(each) for each in group],
            )
        ]

    yield run


@contextlib.contextmanager
def run_tokenrail_server(batch: int, arguments: argparse.Namespace) -> Iterator[Run]:
    options = ["--model", arguments.model, "--max-batch-size", str(batch), "--dtype", "float32"]
    with local_server([sys.executable, "-m", "tokenrail", "serve", *options]) as address:
        yield over_http(address, batch, arguments)


ENGINES: dict[str, Any] = {
    "tokenrail": run_tokenrail,
    "tokenrail, bfloat16": functools.partial(run_tokenrail, dtype="bfloat16"),
    "tokenrail, masks alone": functools.partial(
        run_tokenrail, jump_forward=False, speculative=False
    ),
    "transformers + xgrammar, fixed whitespace": functools.partial(
        run_transformers, any_whitespace=False
    ),
    "transformers + xgrammar, any whitespace": functools.partial(
        run_transformers, any_whitespace=True
    ),
}
COMPARED = list(ENGINES)
ENGINES |= {
    "llama.cpp": run_llama_cpp,
    "llama.cpp, n-gram": functools.partial(run_llama_cpp, flags=_LLAMA_LOOKUP),
    "ik_llama.cpp": run_ik_llama_cpp,
    "ik_llama.cpp, repacked": functools.partial(run_ik_llama_cpp, flags="--run-time-repack"),
    "ik_llama.cpp, n-gram": functools.partial(run_ik_llama_cpp, flags=_IK_LOOKUP),
    "OpenVINO GenAI": run_openvino,
}
COMPARED_ON_GGUF = ["tokenrail", "llama.cpp", "llama.cpp, n-gram", "OpenVINO GenAI"]
COMPARED_WITH_IK = ["ik_llama.cpp", "ik_llama.cpp, repacked", "ik_llama.cpp, n-gram"]
ENGINES |= {
    mode: functools.partial(run_tokenrail, whitespace=mode)
    for mode in ("spaced", "compact", "indented", "flexible")
}
ENGINES |= {
    "no-lookup": functools.partial(run_tokenrail, speculative=False),
    "http": run_tokenrail_server,
}
