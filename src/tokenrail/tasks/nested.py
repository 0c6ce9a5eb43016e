"""Find the fields of nested objects."""

from collections.abc import Callable
from typing import Any

from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.options import alternatives_of
from tokenrail.grammar.schema.text_fields import (
    may_be,
    only_shape,
)
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import (
    Field,
    FieldGroup,
    Finder,
    Finding,
    Place,
    Reports,
    fields_of,
    reports_under,
    value_in,
)
from tokenrail.types.results import FieldReport

# It makes the finder of all of an inner object's fields.
Inner = Callable[[FieldGroup], Finder]


def inner_group(group: FieldGroup, name: str, fields: list[Field]) -> FieldGroup:
    """The group of the object that a field holds, or of each one in its list."""
    values = ((text, value_in(record, name)) for text, record in group.examples)
    objects = [
        (text, each)
        for text, value in values
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, dict)
    ]
    return group._replace(fields=fields, path=(*group.path, name), examples=objects)


def object_finding(shape: Object, findings: dict[str, Finding]) -> Finding:
    """The finding of an object, from those of some of its fields."""
    properties: dict[str, Any] = {}
    required = []
    for field in fields_of(shape):
        finding = findings.get(field.name)
        if finding and finding.is_absent and not _is_null_by_default(field, shape):
            properties[field.name] = False
        elif finding:
            properties[field.name] = finding.rule
            required += [field.name] if finding.is_present or finding.is_absent else []
    own = {name: each for name, each in findings.items() if properties[name] is not False}

    def reports(value: Any) -> Reports:
        found: dict[str, FieldReport] = {}
        for name in own.keys() & (value or {}).keys():
            found |= reports_under(name, own[name].reports(value[name]))
        known = [each.confidence for each in found.values() if each.confidence is not None]
        return found | {"": FieldReport(min(known, default=None))}

    is_settled = len(findings) == len(fields_of(shape)) and all(
        f.is_settled for f in findings.values()
    )
    rule = {"type": "object", "properties": properties, "required": required}
    return Finding(rule, reports, is_settled, is_found=True)


def _is_null_by_default(field: Field, shape: Object) -> bool:
    """Whether an absent field is written as null. Any other is left out, and takes its default."""
    if shape.indices[field.name] in shape.required:
        return True
    defaults = (atom.get("default") for atoms in alternatives_of(field.node) for atom in atoms)
    return may_be(field.node, "null") and all(default is None for default in defaults)


def _confidence(finding: Finding) -> float:
    report = finding.reports(finding.rule.get("const"))[""]
    return 1.0 if report.confidence is None else report.confidence


class ObjectFinder:
    """Finds the fields that hold an object. An optional one is absent if all its fields are."""

    def __init__(self, group: FieldGroup, inner: Inner) -> None:
        self._objects: list[tuple[Field, Object, Finder]] = []
        for field in group.fields:
            if field.name and (shape := only_shape(field.node, Object)):
                # What an optional object requires is there only if the object is.
                fields = [
                    f._replace(is_optional=f.is_optional or field.is_optional)
                    for f in fields_of(shape)
                ]
                if (finder := inner(inner_group(group, field.name, fields))).names:
                    self._objects.append((field, shape, finder))
        self.names = [field.name for field, _, _ in self._objects]

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        tasks = [finder.find(place.inside(field.name, "{")) for field, _, finder in self._objects]
        found = {}
        for (field, shape, _), findings in zip(
            self._objects, (yield from together(tasks)), strict=True
        ):
            if not findings:
                continue
            needed = {each.name for each in fields_of(shape) if not each.is_optional}
            if field.is_optional and all(each.is_empty for each in findings.values()):
                # A field that no finder takes, such as a label, may be there alone.
                if len(findings) == len(fields_of(shape)) or needed & findings.keys():
                    found[field.name] = Finding.absent(min(map(_confidence, findings.values())))
                continue
            kept = {n: each for n, each in findings.items() if not (each.is_absent and n in needed)}
            found[field.name] = object_finding(shape, kept)
        return found
