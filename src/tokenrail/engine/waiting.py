"""The order in which submissions start their samples."""

import bisect
import operator
from collections import OrderedDict
from collections.abc import Iterator

from tokenrail.engine.callers import Caller, Item
from tokenrail.engine.submission import Submission

_NUMBER = operator.attrgetter("number")


class WaitingLine:
    """Holds the submissions that have samples yet to start.

    Callers take turns, so a large call blocks no other. Within a caller the earliest item goes
    first, so that items finish early and few of their prompts are in the cache at once.
    """

    def __init__(self) -> None:
        self._items: OrderedDict[Caller, list[Item]] = OrderedDict()
        self._submissions: dict[Item, OrderedDict[Submission, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, submission: Submission) -> None:
        item = submission.item
        if item not in self._submissions:
            self._submissions[item] = OrderedDict()
            bisect.insort(self._items.setdefault(item.caller, []), item, key=_NUMBER)
        self._submissions[item][submission] = None

    def discard(self, submission: Submission) -> None:
        item = submission.item
        if submission not in self._submissions.get(item, ()):
            return
        del self._submissions[item][submission]
        if not self._submissions[item]:
            del self._submissions[item]
            items = self._items[item.caller]
            del items[bisect.bisect_left(items, item.number, key=_NUMBER)]
            if not items:
                del self._items[item.caller]

    def heads(self) -> Iterator[Submission]:
        """Each caller's next submission, beginning with the caller whose turn it is."""
        for items in self._items.values():
            if submission := next(filter(None, map(self.head_of, items)), None):
                yield submission

    def head_of(self, item: Item) -> Submission | None:
        """The item's next submission. One that a helper is still busy with is passed over."""
        return next((each for each in self._submissions.get(item, ()) if not each.is_busy), None)

    def take_turn(self, submission: Submission) -> int:
        """Return the index of the submission's next sample, and send its caller to the back."""
        self._items.move_to_end(submission.item.caller)
        submission.started += 1
        if submission.started == len(submission.samples):
            self.discard(submission)
        return submission.started - 1
