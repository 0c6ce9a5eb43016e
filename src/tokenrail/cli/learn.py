"""tokenrail eval and tokenrail tune"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tokenrail.cli import options
from tokenrail.errors import ConfigError
from tokenrail.types.constraints import Choice, JsonSchema

if TYPE_CHECKING:
    from tokenrail.batch.examples import Examples
    from tokenrail.batch.readers import Reading
    from tokenrail.tasks.evaluation import Evaluation

_file_options = options.Group(
    click.option(
        "--column",
        "--extract",
        "--classify",
        "column",
        metavar="COLUMN",
        is_flag=False,
        flag_value="text",
        help="The column that has the texts. By default it is 'text'.",
    ),
    click.option("--encoding", help="Of the files, if not UTF-8: such as cp1252."),
    click.option("--sheet", help="The sheet of an .xlsx file, if several have the column."),
)


class _Labelled(NamedTuple):
    """How to read a file of texts with their right answers."""

    constraint: JsonSchema | Choice
    column: str
    reading: "Reading"

    @classmethod
    def take(cls, values: options.Values) -> "_Labelled":
        from tokenrail.batch.readers import Reading

        constraint = options.take_constraint(values)
        if not isinstance(constraint, JsonSchema | Choice):
            raise ConfigError("The record is missing. Give --schema, or --choice for each label.")
        given = _file_options.take(values)
        options.require_encoding(given.get("encoding"))
        return cls(constraint, given.pop("column", "text"), Reading(**given))

    def read_beside(self, cases: Path, examples: Path, sheet: str | None) -> "Examples":
        """Read the examples that go with a file of cases."""
        from tokenrail.batch.examples import reading_beside

        reading = reading_beside(cases, self.reading, examples, sheet)
        return self._replace(reading=reading).read(examples)

    @property
    def schema(self) -> JsonSchema:
        from tokenrail.batch.column_tasks import ClassifyTask

        if isinstance(self.constraint, Choice):
            return ClassifyTask(column=self.column, labels=self.constraint).review_schema
        return self.constraint

    def read(self, path: Path) -> "Examples":
        from tokenrail.batch.examples import read_labels, read_records

        if isinstance(self.constraint, Choice):
            return read_labels(path, self.column, self.constraint, self.reading)
        return read_records(path, self.column, self.constraint, self.reading)


@click.command("eval")
@click.argument("cases", type=Path)
@_file_options
@options.constraint_options
@click.option("--examples", type=Path, help="Another such file, for the prompt.")
@options.examples_sheet_option
@click.option("--instructions", help="More for the prompt.")
@click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="Find the confidence from which values have it. By default 0.95.",
)
@click.option("--review", type=Path, metavar="FILE.html", help="Write a page of the mistakes.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@options.sampling_options
@options.tokenizer_options
@options.engine_options
@options.served_options
def evaluate(
    cases: Path,
    examples: Path | None,
    examples_sheet: str | None,
    instructions: str | None,
    precision: float,
    review: Path | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Score extraction on a file of texts and their right records, such as saved corrections."""
    from tokenrail.api.llm import LLM
    from tokenrail.batch.examples import Examples
    from tokenrail.batch.reviews import require_reviewable
    from tokenrail.tasks.examples import checked_examples, checked_pairs
    from tokenrail.types.tuning import digest_of_text

    labelled, sampling = _Labelled.take(values), options.sampling_options.take(values)
    schema, pairs = labelled.schema.for_generation(), labelled.read(cases).whole
    if examples_sheet is not None and not examples:
        raise ConfigError("--examples-sheet needs --examples. Remove it.")
    given = labelled.read_beside(cases, examples, examples_sheet) if examples else Examples()
    shown = given.for_prompt()
    # What is wrong with a file is said before the model loads.
    checked_pairs(schema, pairs, "Case")
    checked_examples(schema, shown)
    if review:
        require_reviewable(review)
    llm = LLM.from_config(options.take_settings(values))
    report = llm.evaluate(pairs, schema, examples=shown, instructions=instructions, **sampling)
    # The prompt has only excerpts of long examples.
    seen = {digest_of_text(text) for text, _ in given.whole}
    shared = {index for index, (text, _) in enumerate(pairs) if digest_of_text(text) in seen}
    report.also_examples = sorted({*report.also_examples, *shared})
    if as_json:
        click.echo(json.dumps(_as_data(report, precision), ensure_ascii=False, default=str))
    else:
        click.echo(f"{report}\n\n{report.threshold(precision)}")
    if review:
        _write_mistakes(review, report, schema)


def _as_data(report: "Evaluation", precision: float) -> dict[str, Any]:
    def figures(score: Any) -> dict[str, Any]:
        names = ("f1", "precision", "recall", "interval", "right", "found", "expected")
        return {name: getattr(score, name) for name in names}

    return figures(report) | {
        "fields": {name: figures(score) for name, score in report.fields.items()},
        "threshold": dataclasses.asdict(report.threshold(precision)),
        "failed": report.failed,
        "also_examples": report.also_examples,
        "mistakes": list(map(dataclasses.asdict, report.mistakes)),
    }


def _write_mistakes(path: Path, report: "Evaluation", schema: JsonSchema) -> None:
    from tokenrail.review import ReviewItem, write_review

    notes: dict[int, list[str]] = {index: [] for index in report.failed}
    for mistake in report.mistakes:
        notes.setdefault(mistake.case, []).append(str(mistake))
    items = (ReviewItem(f"Case {at + 1}", report.outputs[at], own) for at, own in notes.items())
    write_review(path, items, schema)


@click.command()
@click.argument("examples", type=Path)
@click.argument("output", type=Path)
@click.option("--model", "-m", required=True, help="A hub name or a folder.")
@_file_options
@options.constraint_options
@click.option("--minutes", type=float, help="Train for at most so long. By default 20.")
def tune(examples: Path, output: Path, model: str, minutes: float | None, **values: Any) -> None:
    """Train an adapter on a file of texts and their records. Run it again to resume.

    OUTPUT is a folder, which --model then takes in every command.
    """
    from tokenrail.tuning import tune as tuning

    labelled = _Labelled.take(values)
    minutes = tuning.DEFAULT_MINUTES if minutes is None else minutes
    tuning.tune(model, labelled.schema, labelled.read(examples).whole, output, minutes=minutes)
