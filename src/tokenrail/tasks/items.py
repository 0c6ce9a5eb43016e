"""Make the finding of a list from the findings of its items."""

import functools
import math
from typing import Any, NamedTuple

from tokenrail.grammar.schema.text_fields import list_shape, may_be
from tokenrail.tasks.findings import Field, Finding, Reports, reports_under
from tokenrail.types.results import FieldReport, Origin

# A list that is too long for the budget keeps this share of its items, again and again.
_KEPT = 0.9


class Item(NamedTuple):
    finding: Finding
    confidence: float | None


def list_finding(
    field: Field, items: list[Item], absence: float, is_part: bool, origin: Origin = "model"
) -> Finding:
    """The list of these items, or of the surest that fit. `absence` is the chance of none at all.

    If the schema asks for more than were found, the model writes the others.
    """
    array = list_shape(field.node)
    assert array
    items = _surest(items, array.high)
    fewest = 0 if is_part else array.low
    if not items and (may_be(field.node, "null") or (fewest and field.is_optional)):
        return Finding.of(None, {"": FieldReport(absence, origin=origin)})
    known = [item.confidence for item in items if item.confidence is not None]
    own = FieldReport(min(known, default=None if items else absence), origin=origin)

    def reports(value: list[Any]) -> Reports:
        found = {"": own}
        for index, (item, written) in enumerate(zip(items, value, strict=False)):
            found |= reports_under(index, item.finding.reports(written))
        return found

    rules = [item.finding.rule for item in items]
    if len(items) < fewest:
        rule = {"type": "array", "uniqueItems": True} | ({"prefixItems": rules} if rules else {})
        return Finding(rule, reports, is_found=True)
    if all(list(rule) == ["const"] for rule in rules):
        rule = {"const": [rule["const"] for rule in rules]}
    else:
        rule = {"type": "array", "prefixItems": rules, "items": False, "minItems": len(rules)}
    fewer = _surest(items, max(fewest, math.ceil(len(items) * _KEPT) - 1, 0))
    shortened = functools.partial(list_finding, field, fewer, 0.0, is_part, "cut")
    is_settled = all(item.finding.is_settled for item in items)
    return Finding(rule, reports, is_settled, True, shortened if len(fewer) < len(items) else None)


def _surest(items: list[Item], most: int | None) -> list[Item]:
    """At most so many of the items, in their order."""
    ranked = sorted(range(len(items)), key=lambda index: -(items[index].confidence or 0))
    return [items[index] for index in sorted(ranked[:most])]
