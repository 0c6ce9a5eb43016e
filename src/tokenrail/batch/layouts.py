"""How the results for one input become the rows and columns of the output."""

import collections
import json
from typing import Any, NamedTuple

from tokenrail.errors import ConfigError, unknown_name
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.excerpts import leaves_of
from tokenrail.types.constraints import JsonSchema

Results = dict[str, Any]
RESULT_TYPES: dict[str, type] = {
    "text": str,
    "value": str,
    "valid": bool,
    "error": str,
    "finish_reason": str,
}
_CONFIDENCE_PLACES = 4
# It lists the values that the budget cut or filled in.
_DOUBTS = "cut_or_filled"
# It lists the values that are less sure than `--min-confidence`.
NEEDS_REVIEW = "needs_review"
_NO_INTEGER = {"not": {"type": "integer"}}


def rounded(confidence: float | None) -> float | None:
    return None if confidence is None else round(confidence, _CONFIDENCE_PLACES)


class Layout:
    """One row, with a column for each result."""

    # Whether an input may have several rows.
    has_items = False

    def __init__(self, first: dict[str, type] | None = None) -> None:
        # The columns in order, and what each holds in a format that has types.
        self.types = (first or {}) | RESULT_TYPES

    def rows_of(self, results: Results) -> list[Results]:
        return [{name: results.get(name) for name in self.types}]

    def confidences_in(self, row: dict[str, Any]) -> dict[str, Any]:
        """The cells of an output's row that hold a confidence, by the value's JSON pointer."""
        return {"": row.get("label_confidence")}


class _Field(NamedTuple):
    """A value that has a column: a field of the record or of the row's item, or that item."""

    name: str | None
    is_of_item: bool
    column: str


class RecordLayout(Layout):
    """Columns for each field of a record. With `each`, a row for each item of that list."""

    def __init__(self, schema: JsonSchema, each: str | None, has_pages: bool) -> None:
        self._each, self.has_items = each, each is not None
        self._notes = {"confidence": float} | ({"page": int} if has_pages else {})
        last: dict[str, type] = {_DOUBTS: str} | ({"fields": str} if each or has_pages else {})
        nodes = _nodes_of(record_shape(root_of(schema.for_generation())))
        item = _item_of(nodes, each) if each is not None else None
        self._fields: list[_Field] = []
        types: dict[str, type] = {"item": int} if item else {}
        names = [*nodes, *(_item_nodes(item) if item else ())]
        taken = {*types, *last, *RESULT_TYPES, *(f"{a}_{b}" for a in names for b in self._notes)}

        def add(name: str | None, is_of_item: bool, node: Node) -> None:
            column = name or each or ""
            while column in taken or column in types:
                column = f"{each if is_of_item else 'field'}_{column}"
            self._fields.append(_Field(name, is_of_item, column))
            types[column] = _type_of(node)
            types.update({f"{column}_{note}": kind for note, kind in self._notes.items()})

        for name, node in nodes.items():
            add(name, False, node)
        for part, node in _item_nodes(item).items() if item else ():
            add(part, True, node)
        super().__init__(types | last)
        # The column of each of the record's own fields.
        self.columns = {f.name: f.column for f in self._fields if f.name and not f.is_of_item}

    def rows_of(self, results: Results) -> list[Results]:
        # The reports inside each item of the list, by its index, and all the others.
        of_items: dict[str, Results] = collections.defaultdict(dict)
        others, prefix = {}, _pointer(self._each, "")
        for pointer, report in results.get("fields", {}).items():
            if self._each and pointer.startswith(prefix):
                of_items[pointer.removeprefix(prefix).partition("/")[0]][pointer] = _shown(report)
            else:
                others[pointer] = _shown(report)
        record = results.get("value")
        items = record.get(self._each) if self._each and record else None
        places = range(len(items)) if items else [None]
        return [self._row(results, at, others | of_items[str(at)]) for at in places]

    def confidences_in(self, row: dict[str, Any]) -> dict[str, Any]:
        return {_pointer(name): row.get(f"{column}_confidence") for name, _, column in self._fields}

    def _row(self, results: Results, at: int | None, reports: Results) -> Results:
        """The row of the item at this index, or the one row of a record that has no items."""
        row = {name: results.get(name) if name in RESULT_TYPES else None for name in self.types}
        if not results["valid"]:
            return row
        record, item = results["value"], None
        if self._each:
            item = None if at is None else record[self._each][at]
            text = None if at is None else json.dumps(item, ensure_ascii=False)
            row |= {"item": None if at is None else at + 1, "text": text, "value": item}
        for name, is_of_item, column in self._fields:
            holder, path = (item, [self._each, at]) if is_of_item else (record, [])
            row[column] = holder if name is None else (holder or {}).get(name)
            report = reports.get(_pointer(*path) if name is None else _pointer(*path, name), {})
            row |= {f"{column}_{note}": report.get(note) for note in self._notes}
        doubts = [key[1:] or "(record)" for key, each in reports.items() if "origin" in each]
        row[_DOUBTS] = ", ".join(doubts) or None
        if self._each or "page" in self._notes:
            row["fields"] = reports
        return row


class FlaggingLayout(Layout):
    """Another layout, and a column that lists the values with less than some confidence."""

    def __init__(self, inner: Layout, least: float) -> None:
        if NEEDS_REVIEW in inner.types:
            raise ConfigError(
                f"--min-confidence adds the column {NEEDS_REVIEW}. Rename that field."
            )
        self._inner, self._least, self.has_items = inner, least, inner.has_items
        self.types = {NEEDS_REVIEW: str} | inner.types

    def rows_of(self, results: Results) -> list[Results]:
        rows = self._inner.rows_of(results)
        if not results["valid"]:
            return [{NEEDS_REVIEW: "(record)"} | row for row in rows]
        reports = results.get("fields", {})
        given = (
            _pointer(*path) for path, value in leaves_of(results["value"]) if value is not None
        )
        unsure = [at for at in given if (reports.get(at, {}).get("confidence") or 0) < self._least]
        listed = (
            [at[1:] or "(record)" for at in unsure if at in _reports_in(row, reports)]
            for row in rows
        )
        return [
            {NEEDS_REVIEW: ", ".join(own) or None} | row
            for own, row in zip(listed, rows, strict=True)
        ]

    def confidences_in(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._inner.confidences_in(row)


def _reports_in(row: Results, of_record: Results) -> Results:
    """The row of a list's item has no reports on the other items."""
    return row.get("fields") or of_record


def _shown(report: dict[str, Any]) -> dict[str, Any]:
    """What the output shows of a value's report. It has an `origin` only if that is unusual."""
    shown = {name: report[name] for name in ("span", "spans", "page")}
    origin = {} if report["origin"] == "model" else {"origin": report["origin"]}
    return {"confidence": rounded(report["confidence"]), **shown, **origin}


def _pointer(*path: object) -> str:
    return pointer_of(path)[1:]


def _nodes_of(record: Object | None) -> dict[str, Node]:
    return {name: record.node(at) for at, name in enumerate(record.names)} if record else {}


def _item_of(nodes: dict[str, Node], each: str) -> Node:
    """Take the list out of a record's fields, and give what its items are."""
    lists = {}
    for name, node in nodes.items():
        shapes = node.of_type("array").live_shapes
        if shapes and isinstance(shapes[0], Array) and _kinds_of(node) == {"array"}:
            lists[name] = shapes[0]
    if not lists:
        raise ConfigError("--each needs a field that is a list, and --schema has none. Remove it.")
    if each not in lists:
        raise ConfigError(f"--each: {unknown_name('list', each, lists)}")
    del nodes[each]
    return lists[each].rest


def _item_nodes(item: Node) -> dict[str | None, Node]:
    """An item's fields. Any item but a record is one value, which has no name."""
    fields = _nodes_of(record_shape(item))
    return dict(fields.items()) if fields else {None: item}


def _kinds_of(node: Node) -> set[str]:
    kinds = ("boolean", "number", "string", "array", "object")
    return {kind for kind in kinds if may_be(node, kind)}


def _type_of(node: Node) -> type:
    kinds = _kinds_of(node)
    if kinds == {"number"}:
        fractions = node.normaliser.node([*node.schemas, _NO_INTEGER])
        return float if may_be(fractions, "number") else int
    return bool if kinds == {"boolean"} else str
