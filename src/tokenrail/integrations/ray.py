"""Generation on Ray Data, which needs the `ray` extra."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenrail.api.service import Service
from tokenrail.batch.job import output_names
from tokenrail.batch.layouts import RESULT_TYPES
from tokenrail.batch.tables import Row
from tokenrail.batch.task import PromptTask
from tokenrail.config import read_config
from tokenrail.types.constraints import as_constraint
from tokenrail.types.sampling import SamplingParams

__all__ = ["Generator"]


class Generator:
    """A class for `Dataset.map_batches`, with one engine in each actor.

    `config` is a model's name, or the arguments of `LLM`. The other arguments are those of
    `tokenrail batch`. Each row gains `text`, `value` (as JSON), `valid`, `error` and
    `finish_reason`. With a seed, a row's random numbers depend on its cells alone.
    """

    def __init__(
        self,
        config: str | Mapping[str, Any],
        constraint: Any = None,
        *,
        prompt_column: str = "prompt",
        template: str | None = None,
        constraint_column: str | None = None,
        raw: bool = False,
        **sampling: Any,
    ) -> None:
        SamplingParams(**sampling)
        constraint = None if constraint is None else as_constraint(constraint)
        self._task = PromptTask(
            prompt_column, template, constraint, constraint_column, raw, sampling
        )
        self._service = Service(
            **{"model": config} if isinstance(config, str) else read_config(config)
        )

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        cells = zip(*(map(_plain, column) for column in batch.values()), strict=True)
        rows = [Row(dict(zip(batch, row, strict=True))) for row in cells]
        results = [
            result
            for _, result in self._task.run(self._service, [(row.fields, row) for row in rows])
        ]
        for result in results:
            result["value"] = (
                None if result["error"] else json.dumps(result["value"], ensure_ascii=False)
            )
        added = {name: [result[name] for result in results] for name in RESULT_TYPES}
        return {new: batch[name] for name, new in output_names(batch).items()} | added


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
