"""tokenrail batch"""

import functools
from pathlib import Path
from typing import Any

import click

from tokenrail.cli import options
from tokenrail.errors import ConfigError


@click.command()
@click.argument("source", metavar="INPUT", type=Path)
@click.argument("target", metavar="OUTPUT", type=Path)
@click.option(
    "--prompt-column", default="prompt", show_default=True, help="It holds a text or messages."
)
@click.option(
    "--template", help="The prompt, in which {name} stands for the row's cell of that name."
)
@options.constraint_options
@click.option("--constraint-column", help="It holds each row's own constraint.")
@options.raw_option
@click.option(
    "--ray", "address", help="Run on the Ray cluster at this address; 'local' starts one."
)
@click.option("--actors", type=click.IntRange(1), help="How many engines to run on Ray.")
@options.sampling_options
@options.tokenizer_options
@options.engine_options
def batch(
    source: Path, target: Path, address: str | None, actors: int | None, **values: Any
) -> None:
    """Answer each row of a JSON Lines, CSV or Parquet file. Run it again to resume."""
    from tokenrail.api.service import Service
    from tokenrail.batch.cluster import Cluster
    from tokenrail.batch.job import Worker, run_job
    from tokenrail.batch.task import Task
    from tokenrail.config import EngineConfig
    from tokenrail.grammar.recognizer import recognizer_of
    from tokenrail.types.sampling import SamplingParams

    constraint, sampling = options.take_constraint(values), options.sampling_options.take(values)
    settings = options.take_settings(values)
    task = Task(constraint=constraint, sampling=sampling, **values)
    # What is wrong for every row is said once, before any work.
    SamplingParams(**sampling)
    EngineConfig(**settings)
    if constraint:
        recognizer_of(constraint)
    if not task.columns:
        raise ConfigError("--template names no column. Write one as {name}.")

    def start_worker() -> Worker:
        return (
            Cluster(address, actors, settings, task)
            if address
            else functools.partial(task.run, Service(**settings))
        )

    rows, resumed, failed = run_job(source, target, task, settings, start_worker)
    earlier = f" {resumed:,} were done before." if resumed else ""
    click.echo(
        f"{target} has {rows:,} rows.{earlier} {failed:,} of the new ones have an error.", err=True
    )
