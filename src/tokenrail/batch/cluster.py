"""A batch's rows on Ray Data, which schedules them and retries those of an actor that dies."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from tokenrail.api.service import Service
from tokenrail.batch.tables import Row
from tokenrail.batch.task import BatchTask
from tokenrail.errors import ConfigError

_ROWS_PER_BLOCK = 128
_BLOCKS_PER_ACTOR = 4


class _Actor:
    """Runs the task on blocks of rows. They travel pickled, as cells need not share a type."""

    def __init__(self, settings: dict[str, Any], task: BatchTask) -> None:
        self._service, self._task = Service(**settings), task

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        rows = [row for block in batch["block"] for row in pickle.loads(block)]
        return {"block": [pickle.dumps(list(self._task.run(self._service, rows)))]}


class Cluster:
    """Runs a task's rows on Ray actors, and gives their results in order."""

    def __init__(
        self, address: str, actors: int | None, settings: dict[str, Any], task: BatchTask
    ) -> None:
        try:
            import ray.data
        except ImportError:
            raise ConfigError(
                "--ray needs the ray extra. Install it with: pip install '.[ray]'"
            ) from None
        try:
            ray.init(
                address,
                log_to_driver=False,
                **({"include_dashboard": False} if address == "local" else {}),
            )
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"Cannot reach Ray at {address}: {error}. Check --ray.") from None
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        resources = ray.cluster_resources()
        gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
        self._actors = actors or gpus or max(len(ray.nodes()), min(2, cpus))
        if self._actors > (gpus or cpus):
            raise ConfigError(f"The cluster has room for {gpus or cpus} actors. Lower --actors.")
        self._options = {
            "fn_constructor_args": (settings, task),
            "compute": ray.data.ActorPoolStrategy(size=self._actors),
            **({"num_gpus": 1} if gpus else {"num_cpus": cpus // self._actors}),
        }

    def __call__(self, rows: Iterable[tuple[Any, Row]]) -> Iterator[tuple[Row, dict[str, Any]]]:
        import pyarrow
        import ray.data

        upcoming = iter(rows)
        blocks: list[Any] = []
        # The first blocks are small, so that a short input still reaches every actor.
        while chunk := list(
            itertools.islice(
                upcoming,
                min(8 << len(blocks) // (self._actors * _BLOCKS_PER_ACTOR), _ROWS_PER_BLOCK),
            )
        ):
            blocks.append(ray.put(pyarrow.table({"block": [pickle.dumps(chunk)]})))
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            _Actor, batch_size=1, **self._options
        )
        for done in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for block in done["block"].to_pylist():
                yield from pickle.loads(block)
