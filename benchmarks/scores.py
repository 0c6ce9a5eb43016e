"""Score records as `evaluate` does, whichever engine or revision wrote them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """A record as JSON data, or None if there is no valid one. It can leave its process."""

    record: Any
    # By their JSON pointers.
    confidences: dict[str, float | None] | None = None
    spans: dict[str, tuple[int, int] | None] | None = None

    @classmethod
    def of(cls, output: Any) -> "Answer":
        return cls(
            json.loads(output.text) if output.valid else None,
            {pointer: report.confidence for pointer, report in output.fields.items()},
            {pointer: report.span for pointer, report in output.fields.items()},
        )


def report_on(cases: Sequence[dict[str, Any]], answers: Sequence[Answer]) -> Any:
    """The report of `evaluate`, for cases whose `expected` values are all strings."""
    # An earlier revision, which `--against` runs, has none of these.
    from tokenrail import FieldReport, JsonSchema, Output
    from tokenrail.tasks.evaluate import scored

    outputs = [
        Output(
            json.dumps(record),
            [],
            "stop",
            valid=record is not None,
            fields={at: FieldReport(each) for at, each in (confidences or {}).items()},
        )
        for record, confidences, _ in answers
    ]
    return scored(JsonSchema(True), [case["expected"] for case in cases], outputs, [])


def auroc(scored: Iterable[tuple[float | None, bool]]) -> float:
    """The chance that a right value has a higher confidence than a wrong one."""
    known = [pair for pair in scored if pair[0] is not None]
    right = [confidence for confidence, is_right in known if is_right]
    wrong = [confidence for confidence, is_right in known if not is_right]
    wins = sum((a > b) + (a == b) / 2 for a in right for b in wrong)
    return wins / max(len(right) * len(wrong), 1)


def auroc_of(report: Any) -> str:
    values = [(value.confidence, value.is_right) for value in report.judged()]
    return f"{auroc(values):.2f}" if any(each is not None for each, _ in values) else ""
