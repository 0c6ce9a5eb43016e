"""Generation on Ray Data, which needs the `ray` extra."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas
import pyarrow

from tokenrail.api.service import Service
from tokenrail.batch.job import output_names
from tokenrail.batch.layouts import RESULT_TYPES
from tokenrail.batch.tables import Row
from tokenrail.batch.task import PromptTask, is_missing
from tokenrail.config import read_config
from tokenrail.types.constraints import as_constraint
from tokenrail.types.sampling import SamplingParams

__all__ = ["Generator"]

_ARROW_TYPES = {str: pyarrow.string(), bool: pyarrow.bool_()}


class Generator:
    """A class for `Dataset.map_batches`, with one engine in each actor.

    `config` is a model's name, or the arguments of `LLM`. The other arguments are those of
    `tokenrail batch`. Each row gains `text`, `value` (as JSON), `valid`, `error` and
    `finish_reason`. With a seed, a row's random numbers depend on its cells alone. A batch
    comes back in the `batch_format` that it came in, and a result has one type in all batches.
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

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, pyarrow.Table):
            names = output_names(batch.column_names)
            table = batch.rename_columns(list(names.values()))
            for name, column in self._results(batch.to_pydict()).items():
                table = table.append_column(name, column)
            return table
        names = output_names(batch)
        results = self._results({name: list(batch[name]) for name in names})
        if isinstance(batch, pandas.DataFrame):
            added = {name: pandas.arrays.ArrowExtensionArray(results[name]) for name in results}
            return batch.rename(columns=names).assign(**added)
        # Ray finds a list's type by its values, so a column that has only nulls stays in Arrow.
        added = {
            name: column if column.null_count == len(column) else column.to_pylist()
            for name, column in results.items()
        }
        return {new: _given_back(batch[name]) for name, new in names.items()} | added

    def _results(self, columns: dict[str, list[Any]]) -> dict[str, Any]:
        """The result columns, as Arrow arrays."""
        cells = zip(*(map(_plain, column) for column in columns.values()), strict=True)
        rows = [Row(dict(zip(columns, row, strict=True))) for row in cells]
        results = [
            result
            for _, result in self._task.run(self._service, [(row.fields, row) for row in rows])
        ]
        for result in results:
            result["value"] = (
                None if result["error"] else json.dumps(result["value"], ensure_ascii=False)
            )
        return {
            name: pyarrow.array([_storable(result[name]) for result in results], _ARROW_TYPES[kind])
            for name, kind in RESULT_TYPES.items()
        }


def _given_back(column: Any) -> Any:
    """An input's column. Ray would take arrays of messages for tensors, and pickle them."""
    has_lists = any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in column)
    return list(map(_plain, column)) if has_lists else column


def _storable(value: Any) -> Any:
    """Arrow refuses half of a surrogate pair, which an error may quote."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _plain(cell: Any) -> Any:
    """A cell as JSON would give it. Outside Arrow, a list at any depth comes as an array."""
    if isinstance(cell, np.ndarray | np.generic):
        # A time in nanoseconds would become an integer.
        cell = (cell.astype("datetime64[us]") if cell.dtype == "datetime64[ns]" else cell).tolist()
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    return None if is_missing(cell) or cell is pandas.NA or cell is pandas.NaT else cell
