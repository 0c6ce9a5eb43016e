"""The view as HTML with no script, as a notebook may run none. view.js draws the same marks."""

import html
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tokenrail.view.pages import asset

# view.js has the same two bounds.
_SURE, _UNSURE = 0.8, 0.4
# A notebook saves all that it shows. So a long source keeps only this much around each mark.
_LONG_SOURCE, _CONTEXT = 20_000, 300


class _Value(NamedTuple):
    name: str
    # The last key alone, which stands beside the mark.
    label: str
    shown: str
    # A `FieldReport`, or None. That class is in a higher layer.
    report: Any

    @property
    def rank(self) -> float:
        """Lower is less sure. What the budget cut or filled in comes first."""
        if self.report and self.report.origin != "model":
            return -1
        return 2 if not self.report or self.report.confidence is None else self.report.confidence


def marked_html(source: str, record: str | None, reports: Mapping[str, Any], error: str) -> str:
    """The source with its marks, and the values of the JSON text `record`, the least sure first."""
    data = json.loads(record, parse_float=str, parse_int=str) if record else None
    values = sorted(_values(data, (), reports) if record else (), key=lambda value: value.rank)
    parts = [
        f"<style>{asset('view/view.css')}</style>",
        # MathJax would set the text between two prices in dollars as a formula.
        '<div class="tokenrail tex2jax_ignore mathjax_ignore">',
        f'<p class="error">{_escaped(error)}</p>' if error else "",
        f'<div class="source">{"".join(_pieces(source, values))}</div>',
        f'<div class="fields">{"".join(map(_row, values))}</div></div>',
    ]
    # A lone surrogate could not be sent to the notebook.
    return "".join(parts).encode(errors="replace").decode()


def _values(data: Any, path: tuple[str | int, ...], reports: Mapping[str, Any]) -> Iterator[_Value]:
    if data and isinstance(data, dict | list):
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _values(part, (*path, key), reports)
        return
    pointer = "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)
    name = " › ".join(key if isinstance(key, str) else str(key + 1) for key in path)
    shown = data if isinstance(data, str) else json.dumps(data)
    label = next((key for key in reversed(path) if isinstance(key, str)), "")
    yield _Value(name or "value", label or "value", shown, reports.get(pointer))


def _escaped(text: str) -> str:
    # An HTML parser would turn a carriage return into a line feed.
    return html.escape(text).replace("\r", "&#13;")


def _shade(value: _Value) -> str:
    if value.rank > 1:
        return ""
    return "sure" if value.rank >= _SURE else "unsure" if value.rank >= _UNSURE else "doubtful"


def _pieces(source: str, values: list[_Value]) -> Iterator[str]:
    """Cut the source wherever a span starts or ends, so that spans may overlap."""
    starts: dict[int, list[tuple[int, int]]] = {}
    cuts = {0, len(source)}
    for index, (*_, report) in enumerate(values):
        for start, end in {*report.spans, report.span or (0, 0)} if report else ():
            if 0 <= start < end <= len(source):
                starts.setdefault(start, []).append((index, end))
                cuts |= {start, end}
    covering: list[tuple[int, int]] = []
    for start, end in itertools.pairwise(sorted(cuts)):
        covering = sorted(each for each in covering + starts.get(start, []) if each[1] > start)
        text = source[start:end]
        if covering:
            indices = dict.fromkeys(index for index, _ in covering)
            yield _mark(text, end, [values[index] for index in indices])
        elif len(source) > _LONG_SOURCE and len(text) > 3 * _CONTEXT:
            gap = f'<span class="gap">\n… {len(text) - 2 * _CONTEXT:,} characters …\n</span>'
            yield _escaped(text[:_CONTEXT]) + gap + _escaped(text[-_CONTEXT:])
        else:
            yield _escaped(text)


def _mark(text: str, end: int, values: list[_Value]) -> str:
    """One piece, which lies in a mention of each of `values`."""
    own = [each for each in values if (span := each.report.span) and span[0] < end <= span[1]]
    classes = [_shade(own[0]) if own else "mention", "overlap" if len(own) > 1 else ""]
    title = _escaped(", ".join(each.name for each in values))
    ends = _escaped(", ".join(each.label for each in own if each.report.span[1] == end))
    attributes = f'class="{" ".join(filter(None, classes))}" title="{title}"'
    if ends:
        attributes += f' data-ends="{ends}"'
    return f"<mark {attributes}>{_escaped(text)}</mark>"


def _row(value: _Value) -> str:
    confidence, notes = "", []
    if report := value.report:
        confidence = "" if report.confidence is None else f"{report.confidence:.0%}"
        notes += [f"page {report.page}"] if report.page else []
        notes += [f"{report.origin} by the token budget"] if report.origin != "model" else []
    return (
        f'<div class="field"><bdi class="name">{_escaped(value.name)}</bdi>'
        f'<span class="confidence {_shade(value)}">{confidence}</span>'
        f'<span class="note">{", ".join(notes)}</span>'
        f'<div class="value" dir="auto">{_escaped(value.shown)}</div></div>'
    )
