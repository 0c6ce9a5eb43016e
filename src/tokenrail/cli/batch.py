"""tokenrail batch"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenrail.cli import options
from tokenrail.errors import ConfigError
from tokenrail.types.constraints import Choice, Constraint, JsonSchema

if TYPE_CHECKING:
    from tokenrail.batch.readers import Reading
    from tokenrail.batch.task import BatchTask

_A_COLUMN: Any = {"metavar": "[COLUMN]", "is_flag": False, "flag_value": "text"}

_prompt_options = options.Group(
    click.option("--prompt-column", help="It holds a text or messages. By default it is 'prompt'."),
    click.option(
        "--template", help="The prompt, in which {name} stands for the row's cell of that name."
    ),
    click.option("--constraint-column", help="It holds each row's own constraint."),
    click.option("--raw", is_flag=True, default=None, help="Do not use the chat template."),
)
_column_options = options.Group(
    # A document has no columns, so the name may be left out.
    click.option("--extract", **_A_COLUMN, help="Extract the fields of --schema from it."),
    click.option("--classify", **_A_COLUMN, help="Give it one of the --choice labels."),
    click.option("--each", metavar="FIELD", help="Write a row for each item of this list."),
    click.option("--examples", type=Path, help="A file with that column and the right answers."),
    options.examples_sheet_option,
    click.option(
        "--min-confidence",
        type=click.FloatRange(0, 1),
        help="List the values that have less in the column needs_review.",
    ),
    click.option("--instructions", help="More for the prompt of --extract or --classify."),
    click.option(
        "--calibrate/--no-calibrate",
        default=None,
        help="Whether --classify corrects for the model's liking of a label. By default it does.",
    ),
)


@click.command()
@click.argument("source", metavar="INPUT", type=Path)
@click.argument("target", metavar="OUTPUT", type=Path)
@_column_options
@_prompt_options
@options.constraint_options
@click.option("--review", type=Path, metavar="FILE.html", help="Also write a page to check it on.")
@click.option("--encoding", help="Of the input and the examples, if not UTF-8: such as cp1252.")
@click.option("--sheet", help="The sheet of an .xlsx file, if several have the column.")
@click.option(
    "--ray", "address", help="Run on the Ray cluster at this address; 'local' starts one."
)
@click.option("--actors", type=click.IntRange(1), help="How many engines to run on Ray.")
@options.sampling_options
@options.tokenizer_options
@options.engine_options
@options.served_options
def batch(
    source: Path,
    target: Path,
    review: Path | None,
    encoding: str | None,
    sheet: str | None,
    address: str | None,
    actors: int | None,
    **values: Any,
) -> None:
    """Answer each row of a table, or each document of a folder. Run it again to resume.

    INPUT is a CSV, Excel, JSON or Parquet file, a folder of Parquet parts, or a text, Markdown,
    HTML, PDF, Word or image file or a folder of those.
    """
    from tokenrail.api.service import Service
    from tokenrail.batch.cluster import Cluster
    from tokenrail.batch.job import Job, Worker
    from tokenrail.batch.readers import Reading
    from tokenrail.checkpoint.checkpoint import Checkpoint
    from tokenrail.config import EngineConfig

    # What is wrong for every row is said once, before any work.
    options.require_encoding(encoding)
    if review and not (values["extract"] or values["classify"]):
        raise ConfigError("--review needs --extract or --classify. Remove it.")
    reading = Reading(encoding, sheet)
    task, settings = _take_task(values, source, reading), options.take_settings(values)
    config = EngineConfig(**settings)

    def start_worker() -> Worker:
        return (
            Cluster(address, actors, settings, task)
            if address
            else functools.partial(task.run, Service(**settings))
        )

    def sees() -> bool | None:
        if config.base_url or not isinstance(config.model, str):
            return None
        return Checkpoint.configured(config.model, config.model_kwargs).has_tower()

    say = functools.partial(click.echo, err=True)
    job = Job(source, target, task, reading, review, say, sees)
    rows, inputs, resumed, failed = job.run(settings, start_worker)
    kind = "files" if job.has_documents else "rows"
    origin = f" from {inputs:,} {kind}" if job.has_documents or rows != inputs else ""
    earlier = f" {resumed:,} were done before." if resumed else ""
    say(f"{target} has {rows:,} rows{origin}.{earlier} {failed:,} of the new ones have an error.")


def _refuse(given: options.Values, reason: str) -> None:
    for name in given:
        raise ConfigError(f"--{name.replace('_', '-')} {reason}. Remove it.")


def _take_task(values: options.Values, source: Path, reading: "Reading") -> "BatchTask":
    from tokenrail.batch.examples import reading_beside
    from tokenrail.batch.task import PromptTask
    from tokenrail.grammar.recognizer import recognizer_of
    from tokenrail.types.sampling import SamplingParams

    constraint, sampling = options.take_constraint(values), options.sampling_options.take(values)
    of_prompt, of_column = _prompt_options.take(values), _column_options.take(values)
    SamplingParams(**sampling)
    if constraint:
        recognizer_of(constraint)
    if "extract" in of_column or "classify" in of_column:
        _refuse(of_prompt, "is of no use where tokenrail writes the prompt")
        sheet = of_column.pop("examples_sheet", None)
        if examples := of_column.get("examples"):
            reading = reading_beside(source, reading, examples, sheet)
        elif sheet is not None:
            raise ConfigError("--examples-sheet needs --examples. Remove it.")
        return _column_task(of_column, constraint, sampling, reading)
    _refuse(of_column, "needs --extract or --classify")
    task = PromptTask(constraint=constraint, sampling=sampling, **of_prompt)
    if not task.columns:
        raise ConfigError("--template names no column. Write one as {name}.")
    return task


def _column_task(
    given: options.Values,
    constraint: Constraint | None,
    sampling: options.Values,
    reading: "Reading",
) -> "BatchTask":
    """The task of --extract or --classify. `reading` is that of its examples."""
    from tokenrail.batch.column_tasks import ClassifyTask, ExtractTask
    from tokenrail.batch.examples import read_labels, read_records

    path, instructions = given.pop("examples", None), given.pop("instructions", None)
    if column := given.pop("extract", None):
        each, least = given.pop("each", None), given.pop("min_confidence", None)
        _refuse(given, "cannot be combined with --extract")
        if not isinstance(constraint, JsonSchema):
            raise ConfigError("--extract needs --schema: a JSON Schema, or module:Class.")
        examples = read_records(path, column, constraint, reading).for_prompt() if path else []
        task = ExtractTask(
            column=column,
            instructions=instructions,
            examples=examples,
            schema=constraint,
            sampling=sampling,
            each=each,
            min_confidence=least,
        )
        _ = task.extraction  # Bad examples raise here.
        return task
    if "each" in given:
        raise ConfigError("--each needs --extract. Remove it.")
    _refuse(sampling, "is of no use to --classify, which draws no tokens")
    if not isinstance(constraint, Choice):
        raise ConfigError("--classify needs its labels. Give --choice for each.")
    column = given.pop("classify", "")
    examples = read_labels(path, column, constraint, reading).for_prompt() if path else []
    return ClassifyTask(
        column=column, instructions=instructions, examples=examples, labels=constraint, **given
    )
