"""tokenrail generate"""

import atexit
import contextlib
import dataclasses
import gc
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import pydantic_core

from tokenrail.cli import options
from tokenrail.cli.streams import read_input
from tokenrail.errors import RequestError


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("--prompt", help="The prompt, if not the argument or standard input.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An image that comes before the prompt. It may be given several times.",
)
@options.constraint_options
@options.raw_option
@click.option("-n", "--n", "n", type=int, help="How many outputs to write.")
@click.option(
    "--json", "as_json", is_flag=True, help="Write each output as a JSON line with all its fields."
)
@options.sampling_options
@options.tokenizer_options
@options.engine_options
@options.served_options
def generate(
    text: str | None,
    prompt: str | None,
    images: tuple[Path, ...],
    raw: bool,
    n: int | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Answer a prompt under a constraint. Exits with 1 if an output is not valid."""
    click.get_current_context().with_resource(_with_few_collections())
    from tokenrail.grammar.recognizer import recognizer_of
    from tokenrail.types.sampling import SamplingParams

    if text is not None and prompt is not None:
        raise click.UsageError("Give the prompt once: as the argument, or with --prompt.")
    if images and raw:
        raise click.UsageError("An image needs the chat template. Leave out --raw.")
    constraint, sampling = options.take_constraint(values), options.sampling_options.take(values)
    # Whatever is wrong with these is said before the model loads.
    SamplingParams(n=1 if n is None else n, **sampling)
    if constraint:
        recognizer_of(constraint)
    settings = options.take_settings(values)
    prompt = text if prompt is None else prompt
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = read_input()
    if not prompt:
        raise RequestError("The prompt is empty. Give it as the argument, or on standard input.")

    from tokenrail.api.llm import LLM
    from tokenrail.api.one_call import answer, doubt_about

    shown = [{"type": "image", "image": path} for path in images]
    asked = [{"role": "user", "content": [*shown, prompt]}] if shown else prompt
    outputs = answer(LLM(**settings), asked, constraint, raw, n=n, **sampling).outputs
    for output in outputs:
        click.echo(
            _as_json(output) if as_json else output.text,
            color=True,
        )
        if output.error:
            click.echo(f"The output is not valid: {output.error}.", err=True)
        elif doubt := doubt_about(output):
            click.echo(f"--max-tokens ran out, so {doubt}.", err=True)
    sys.exit(int(any(output.error for output in outputs)))


@contextlib.contextmanager
def _with_few_collections() -> Iterator[None]:
    """Run the garbage collector less often meanwhile.

    It takes a third of a short run, going over what the imports made.
    """
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        # This makes all objects old, without a pass over them.
        gc.freeze()
        gc.unfreeze()
        gc.set_threshold(*before)


def _as_json(output: Any) -> str:
    """An output as JSON, in which the value of a class is plain data."""
    fields = dataclasses.asdict(dataclasses.replace(output, value=None))
    value = pydantic_core.to_jsonable_python(output.value, fallback=str)
    return json.dumps(fields | {"value": value}, ensure_ascii=False)
