"""Give each field of an object to the finder of its kind, and run those side by side."""

import functools
from collections.abc import Callable

from tokenrail.errors import MustReason
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import FieldGroup, Finder, Finding, Place
from tokenrail.tasks.lists import ListFinder
from tokenrail.tasks.nested import ObjectFinder
from tokenrail.tasks.pointing import PointingFinder
from tokenrail.tasks.record_lists import RecordListFinder
from tokenrail.tasks.strings import TextFinder

# A field goes to the first of these that takes it, or else to those of objects.
_KINDS: list[Callable[[FieldGroup], Finder]] = [PointingFinder, ListFinder, TextFinder]
# Objects that lie deeper than this, or within their own kind, are written in the ordinary way.
_DEEPEST = 3


class Finders:
    """The finders of one object's fields. `outer` has the keys of each object around it."""

    def __init__(self, group: FieldGroup, outer: tuple[list[str], ...] = ()) -> None:
        keys = [field.name for field in group.fields]
        kinds = [] if keys in outer else list(_KINDS)
        if kinds and len(outer) < _DEEPEST:
            inner = functools.partial(Finders, outer=(*outer, keys))
            kinds += [
                functools.partial(kind, inner=inner) for kind in (ObjectFinder, RecordListFinder)
            ]
        self._finders: list[Finder] = []
        self.names: list[str] = []
        for kind in kinds:
            left = [field for field in group.fields if field.name not in self.names]
            if (finder := kind(group._replace(fields=left))).names:
                self._finders.append(finder)
                self.names += finder.names

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        found = yield from together([_unless_reasoning(each, place) for each in self._finders])
        return {name: finding for findings in found for name, finding in findings.items()}


def _unless_reasoning(finder: Finder, place: Place) -> Task[dict[str, Finding]]:
    try:
        return (yield from finder.find(place))
    except MustReason:
        # A model that is about to reason gives its fields after that.
        return {}
