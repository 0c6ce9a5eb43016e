"""The function `tokenrail.tune`."""

import importlib.util
import math
import os
from pathlib import Path

from tokenrail.api.base import Examples
from tokenrail.batch.examples import read_records
from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.errors import ConfigError, RequestError
from tokenrail.tasks.examples import checked_examples, schema_of_record

DEFAULT_MINUTES = 20


def tune(
    model: str | os.PathLike[str],
    record: object,
    examples: Examples | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    minutes: float = DEFAULT_MINUTES,
    progress: bool | None = None,
) -> Path:
    """Train a LoRA adapter that extracts `record`, and return the folder `output`, which has it.

    `examples` are pairs of a text and its record, or the `Path` of a file that has the texts in the
    column "text". Training stops once held-out examples no longer improve, or after `minutes`.
    After Ctrl-C, the same call goes on where it was.
    """
    if importlib.util.find_spec("peft") is None:
        raise ConfigError("tune needs the tune extra. Install it with: pip install '.[tune]'")
    from tokenrail.tuning.run import Run

    if isinstance(minutes, bool) or not (
        isinstance(minutes, int | float) and 0 < minutes < math.inf
    ):
        raise RequestError(f"minutes is {minutes!r}. Give a number above 0.")
    schema = schema_of_record(record)
    if isinstance(examples, os.PathLike):
        examples = read_records(Path(examples), "text", schema).whole
    pairs = checked_examples(schema, examples)
    Run(base_model(model), schema, pairs, Path(output), progress).finish(minutes)
    return Path(output)


def base_model(model: str | os.PathLike[str]) -> Checkpoint:
    """The model to tune, under a name by which the adapter can find it from anywhere."""
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(
            f"model is a {type(model).__name__}. Give a hub name or a folder, as the adapter must "
            "name its base."
        )
    base = Checkpoint(Path(model).resolve() if Path(model).exists() else model)
    if base.gguf:
        raise ConfigError(f"{model} is a GGUF file, which peft cannot tune. Give its original.")
    if beneath := base.base():
        raise ConfigError(f"{model} is an adapter. Tune {beneath.name} on all the examples.")
    return base
