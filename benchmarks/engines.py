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


@contextlib.contextmanager
def run_tokenrail(
    batch: int, arguments: argparse.Namespace, whitespace: str | None = None, **settings: Any
) -> Iterator[Run]:
    given = yaml.safe_load(arguments.config.read_text()) if arguments.config else {}
    defaults = {"model": arguments.model, "dtype": "float32", "max_batch_size": batch}
    llm = tokenrail.LLM.from_config(defaults | given | settings)

    def run(requests: list[dict[str, Any]]) -> list[str]:
        llm.reset_prefix_cache()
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
    batch: int, arguments: argparse.Namespace, any_whitespace: bool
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
def run_llama_cpp(batch: int, arguments: argparse.Namespace) -> Iterator[Run]:
    sizes = ["-np", str(batch), "-c", str(512 * batch), "-t", str(torch.get_num_threads())]
    with local_server([arguments.llama_server, "-m", arguments.gguf, *sizes]) as address:
        yield over_http(address, batch, arguments)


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
    "llama.cpp": run_llama_cpp,
}
COMPARED = list(ENGINES)
ENGINES |= {
    mode: functools.partial(run_tokenrail, whitespace=mode)
    for mode in ("spaced", "compact", "indented", "flexible")
}
ENGINES |= {
    "no-lookup": functools.partial(run_tokenrail, speculative=False),
    "http": run_tokenrail_server,
}
