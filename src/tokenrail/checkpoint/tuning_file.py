"""Read and write the file that makes a PEFT adapter a tuned folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import pydantic

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.errors import ConfigError
from tokenrail.types.tuning import FORMAT, PROMPT_VERSION, Tuning

TUNING_FILE = "tokenrail.json"


def read_tuning(checkpoint: Checkpoint) -> Tuning | None:
    """None unless `tune` wrote the checkpoint."""
    if not (checkpoint.base() and checkpoint.find(TUNING_FILE)):
        return None
    return tuning_from(checkpoint.read_json(TUNING_FILE), f"{checkpoint.name}/{TUNING_FILE}")


def tuning_from(data: dict[str, Any], origin: str) -> Tuning:
    for name, known in (("format", FORMAT), ("prompt_version", PROMPT_VERSION)):
        if data.get(name) != known:
            raise ConfigError(
                f"{origin} has the {name} {data.get(name)!r:.20}, and this release of tokenrail "
                f"knows {known}. Upgrade tokenrail, or tune the model again."
            )
    try:
        return pydantic.TypeAdapter(Tuning).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"{origin} is damaged at {first['loc'][0]!r}: {first['msg']}. Tune the model again."
        ) from None


def write_tuning(folder: Path, tuning: Tuning) -> None:
    text = json.dumps(dataclasses.asdict(tuning), indent=2)
    (folder / TUNING_FILE).write_text(text, encoding="utf-8")
