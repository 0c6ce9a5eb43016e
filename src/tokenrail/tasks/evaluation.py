"""The report of `evaluate`: scores with their intervals, the mistakes, and thresholds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenrail.errors import RequestError, unknown_name
from tokenrail.tasks.matching import Match
from tokenrail.tasks.thresholds import Judged, Threshold, threshold_for
from tokenrail.types.results import FieldReport, Output, Span

_RESAMPLES = 1000
_MOST_MISTAKES_SHOWN = 5
_NO_REPORT = FieldReport(None)


@dataclass(frozen=True)
class Score:
    """How many values were right, of those that were found and of those that were expected."""

    right: int
    found: int
    expected: int
    # The F1 on more texts of this kind lies within it, with 95% certainty.
    interval: tuple[float, float]

    @property
    def precision(self) -> float:
        return self.right / self.found if self.found else float(not self.expected)

    @property
    def recall(self) -> float:
        return self.right / self.expected if self.expected else 1.0

    @property
    def f1(self) -> float:
        total = self.found + self.expected
        return 2 * self.right / total if total else 1.0


@dataclass(frozen=True)
class Mistake:
    """A value that is wrong. `found` is None if it is missing, and `expected` if it is too many."""

    # The index of its case.
    case: int
    field: str
    expected: Any
    found: Any
    confidence: float | None
    span: Span | None
    source: str | None = dataclasses.field(repr=False)

    def __str__(self) -> str:
        expected, found = (
            "nothing" if v is None else f"{v!r:.80}" for v in (self.expected, self.found)
        )
        return f"{self.field or 'value'}: expected {expected}, and got {found}"


class Verdict(NamedTuple):
    """One case's output, and how it matches the expected record."""

    output: Output[Any]
    matches: list[Match]


class Evaluation:
    """How right `extract` was on some cases. docs/learning.md describes it."""

    def __init__(
        self, verdicts: Sequence[Verdict], names: Sequence[str], also_examples: list[int]
    ) -> None:
        self.outputs = [verdict.output for verdict in verdicts]
        # The indices of the cases that gave no valid record, and of those that the model was shown.
        self.failed = [index for index, output in enumerate(self.outputs) if not output.valid]
        self.also_examples = also_examples
        self.mistakes: list[Mistake] = []
        self._judged: dict[str | None, list[Judged]] = {None: []}
        # For each field, and under None for all: each case's right, found and expected values.
        counts = {name: np.zeros((len(verdicts), 3)) for name in [None, *names]}
        for case, (output, matches) in enumerate(verdicts):
            for path, pointer, expected, found, is_right in matches:
                report = _NO_REPORT if found is None else output.fields.get(pointer, _NO_REPORT)
                for name in [None, *(".".join(path[: end + 1]) for end in range(len(path)))]:
                    if name not in counts:
                        counts[name] = np.zeros((len(verdicts), 3))
                    counts[name][case] += is_right, found is not None, expected is not None
                    if found is not None:
                        judged = Judged(case, report.confidence, is_right)
                        self._judged.setdefault(name, []).append(judged)
                if not is_right:
                    evidence = report.confidence, report.span, output.source
                    self.mistakes.append(Mistake(case, ".".join(path), expected, found, *evidence))
        # A Bayesian bootstrap over the cases, and two halves of a case that stand for ignorance.
        shapes = np.append(np.ones(len(verdicts)), [0.5, 0.5])
        weights = np.random.default_rng(0).standard_gamma(shapes, (_RESAMPLES, len(shapes)))
        self._all = _score(counts.pop(None), weights)
        self.fields = {str(name): _score(each, weights) for name, each in counts.items()}
        self.f1, self.interval = self._all.f1, self._all.interval
        self.precision, self.recall = self._all.precision, self._all.recall
        self.right, self.found, self.expected = self._all.right, self._all.found, self._all.expected

    def judged(self, field: str | None = None) -> list[Judged]:
        """Each value that was found, of all fields or of one, with its confidence and verdict."""
        if field is not None and field not in self.fields:
            raise RequestError(unknown_name("field", field, self.fields))
        return self._judged.get(field, [])

    def threshold(self, precision: float = 0.95, field: str | None = None) -> Threshold:
        """The confidence from which values have this precision, of all fields or of one."""
        return threshold_for(precision, self.judged(field))

    def __repr__(self) -> str:
        scores = [*self.fields.items(), ("(all)", self._all)]
        width = max(len(name) for name, _ in scores)
        lines = [f"{'Field':{width}}  Values  Precision  Recall    F1  95% interval"]
        for name, score in scores:
            figures = f"{score.precision:9.2f}  {score.recall:6.2f}  {score.f1:4.2f}"
            shown = f"  {figures}  {score.interval[0]:.2f} to {score.interval[1]:.2f}"
            has_values = score.found or score.expected
            lines.append(f"{name:{width}}  {score.expected:6}{shown if has_values else ''}")
        return "\n".join([*lines, "", *self._notes()])

    def _notes(self) -> list[str]:
        notes = [f"Cases: {len(self.outputs):,}. Mistakes: {len(self.mistakes):,}."]
        if self.also_examples:
            shared = _numbered(self.also_examples)
            notes.append(f"These scores are too good, as some cases are examples too: {shared}.")
        if self.failed:
            error = self.outputs[self.failed[0]].error
            notes.append(f"Cases with no record: {_numbered(self.failed)}. The first: {error}")
        surest = sorted(self.mistakes, key=lambda mistake: -(mistake.confidence or 0))
        return notes + [f"Case {m.case + 1}, {m}" for m in surest[:_MOST_MISTAKES_SHOWN]]


def _numbered(indices: list[int]) -> str:
    more = f" and {len(indices) - 10:,} more" if indices[10:] else ""
    return ", ".join(str(index + 1) for index in indices[:10]) + more


def _score(counts: np.ndarray, weights: np.ndarray) -> Score:
    right, found, expected = (int(each) for each in counts.sum(0))
    # One is all right and one all wrong, so that a few perfect cases leave room for doubt.
    size = max((found + expected) / 2 / max(counts.any(1).sum(), 1), 1)
    totals = weights @ np.vstack([counts, [size, size, size], [0, size, size]])
    low, high = np.quantile(2 * totals[:, 0] / (totals[:, 1] + totals[:, 2]), [0.025, 0.975])
    f1 = Score(right, found, expected, (0.0, 1.0)).f1
    return Score(right, found, expected, (min(float(low), f1), max(float(high), f1)))
