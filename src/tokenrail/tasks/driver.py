"""Keep a window of tasks under way on one model.

A task is a generator for one item. It yields queries, is sent their results, and returns the
item's value. If the model refuses its queries, the error is raised at the `yield`.

A task with many steps of its own, such as the parts of a long text, hands them to `each`. Tasks
that ask about the same prompt go on side by side in `together`.

A call is a generator one level up. It yields tasks, is sent their outcomes, and returns what the
user asked for. Most calls yield once; one that needs something for all its items asks that first.
"""

import collections
import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tokenrail import pacing
from tokenrail.errors import ModelUnavailable, TokenrailError
from tokenrail.models.base import Answer, Model
from tokenrail.types.query import Query
from tokenrail.types.results import Result

T = TypeVar("T")

# So many more queries wait than the model works on, so that it never waits for the driver.
_BACKLOG = 64
# Outcomes come in order, so this many may wait for a slow one before them.
_MOST_ITEMS = 4096
# So many of a task's queries are checked before any starts. The rest follow in small parts, each
# when the window has room, so that a large call starts at once and its memory stays flat.
_FIRST_PART, _LATER_PART = 64, 8
# A task has so many subtasks under way at least, or one for so many of the model's rows.
_FEWEST_SUBTASKS, _ROWS_PER_SUBTASK = 4, 8


class Outcome(NamedTuple, Generic[T]):
    """How one task ended: with a value, or with the error that it raised."""

    value: T | None = None
    error: Exception | None = None
    # What went wrong in the model, if that spoilt all the queries of one of its steps.
    failure: BaseException | None = None

    def unwrap(self) -> T:
        """The value. The task's error is raised."""
        if self.error:
            raise self.error
        return self.value  # type: ignore[return-value]


Task = Generator[list[Query], list[Result[Any]], T]
Call = Generator[list[Task[Any]], list[Outcome[Any]], T]


def only(task: Task[T]) -> Call[T]:
    """The call of a single task."""
    (outcome,) = yield [task]
    return outcome.unwrap()


class _Subtasks(NamedTuple):
    """What `each` yields in place of queries."""

    tasks: Iterator[Task[Any]]


def each(tasks: Iterable[Task[T]]) -> Task[list[Outcome[T]]]:
    """Run each task as an item of its own, a few at a time, and give their outcomes in order.

    The model keeps an item's prompts only until it ends, so memory does not grow with their number.
    """
    outcomes: Any = yield _Subtasks(iter(tasks))  # type: ignore[misc]
    return outcomes


def together(tasks: Sequence[Task[T]]) -> Task[list[T]]:
    """Run tasks in step, with their queries in the same rounds. None of them may use `each`.

    If the model refuses a round, each of its tasks asks again alone, to hear only its own error.
    """
    values: dict[int, T] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while replies:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = _resumed(tasks[index], reply)
            except StopIteration as end:
                values[index] = end.value
        reply = yield from _reply_to([query for queries in asked.values() for query in queries])
        if not isinstance(reply, TokenrailError):
            results = iter(reply)
            replies = {at: list(itertools.islice(results, len(each))) for at, each in asked.items()}
            continue
        replies = {}
        for index, queries in asked.items():
            replies[index] = reply if len(asked) == 1 else (yield from _reply_to(queries))
    return [values[index] for index in range(len(tasks))]


def _reply_to(queries: list[Query]) -> Task[list[Result[Any]] | TokenrailError]:
    try:
        return (yield queries)
    except TokenrailError as error:
        return error


def _resumed(task: Task[Any], reply: Any) -> list[Query]:
    return task.throw(reply) if isinstance(reply, Exception) else task.send(reply)


class Watcher:
    """Hears how a call is getting on, on the driver's thread."""

    def answered(self, answer: Answer) -> None:
        """A query has its answer."""

    def progressed(self, done: int, total: int) -> None:
        """Counts a call's items, or the queries of a call that has only one."""


class _Item:
    """A task under way, with the answers to the queries that it last yielded."""

    def __init__(self, number: int, task: Task[Any], parent: "_Item | None" = None) -> None:
        self.number, self.task, self.parent = number, task, parent
        # While it waits for subtasks: those that have begun, how many of them go on, and the rest.
        self.children: list[_Item] = []
        self.running = 0
        self.unbegun: Iterator[Task[Any]] | None = None
        self.queries: list[Query] = []
        self.answers: dict[int, Answer] = {}
        # How many of the queries have been sent, and the parts that are not fully answered.
        self.sent = 0
        self.parts: set[_Part] = set()
        self.failure: BaseException | None = None
        self.outcome: Outcome[Any] | None = None


class _Part:
    """Some of an item's queries, from `first` on, which the session has under `number`."""

    def __init__(self, item: _Item, number: int, first: int, unanswered: int) -> None:
        self.item, self.number, self.first, self.unanswered = item, number, first, unanswered


class Driver:
    """One caller's tasks. Its generators never wait: they yield None until `wake` is called.

    So a thread and an event loop can both drive it.
    """

    def __init__(
        self, model: Model[Any], wake: Callable[[], object], watcher: Watcher | None = None
    ) -> None:
        self._model, self._wake, self._watcher = model, wake, watcher or Watcher()
        self._window = 2 * model.abilities.concurrency + _BACKLOG
        self.session = model.open_session()
        self._job = pacing.Job()
        self._arrived: queue.SimpleQueue[tuple[_Part, int, Answer]] = queue.SimpleQueue()
        # The items that have queries yet to be sent.
        self._sending: collections.deque[_Item] = collections.deque()
        # The items that may have room for another subtask.
        self._branching: collections.deque[_Item] = collections.deque()
        self._most_subtasks = max(
            _FEWEST_SUBTASKS, model.abilities.concurrency // _ROWS_PER_SUBTASK
        )
        self._numbers = itertools.count()
        self._finished = self._unanswered = 0
        # The size of the list of tasks that a call has yielded.
        self._total = 0

    def close(self) -> None:
        """Cancel whatever is left. Any thread may call it."""
        self._job.is_cancelled = True
        self.session.close()

    def run(self, call: Call[T]) -> Generator[None, None, T]:
        """Do a whole call, and return its value."""
        outcomes: Any = None
        while True:
            try:
                with self._working():
                    tasks = call.send(outcomes)
            except StopIteration as end:
                return end.value
            outcomes, self._finished, self._total = [], 0, len(tasks)
            for outcome in self.outcomes(tasks):
                if outcome is None:
                    yield
                else:
                    outcomes.append(outcome)
            _raise_if_all_failed(outcomes)

    def outcomes(self, tasks: Iterable[Task[T]]) -> Iterator[Outcome[T] | None]:
        """Each task's outcome, in order. Tasks are taken only as the window has room for them."""
        upcoming = iter(tasks)
        items: collections.deque[_Item] = collections.deque()
        while True:
            # Items that have begun go first, so that few documents are in the cache at once.
            if not self._arrived.empty():
                self._take(*self._arrived.get())
            elif items and items[0].outcome is not None:
                yield items.popleft().outcome
            elif self._sending and self._unanswered < self._window:
                self._send_more(self._sending.popleft())
            elif self._branching and self._unanswered < self._window:
                self._branch(self._branching.popleft())
            elif self._has_room(len(items)) and (task := next(upcoming, None)) is not None:
                items.append(_Item(next(self._numbers), task))
                self._advance(items[-1], None)
            elif items:
                yield None
            else:
                return

    def _has_room(self, items: int) -> bool:
        return self._unanswered < self._window and items < _MOST_ITEMS

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """What runs inside can be cancelled, and makes way for other callers if it is slow."""
        self._job.background_from = time.monotonic() + pacing.FOREGROUND_SECONDS
        with self._job.running():
            pacing.checkpoint(0)
            yield

    def _take(self, part: _Part, index: int, answer: Answer) -> None:
        self._unanswered -= 1
        item = part.item
        if part not in item.parts:
            return
        part.unanswered -= 1
        if not part.unanswered:
            self._drop(part)
        item.answers[part.first + index] = answer
        self._watcher.answered(answer)
        if self._total == 1 and not item.parent:
            self._watcher.progressed(len(item.answers), len(item.queries))
        if len(item.answers) < len(item.queries):
            return
        answers = [item.answers[index] for index in range(len(item.queries))]
        if all(answer.failure for answer in answers):
            item.failure = answers[0].failure
        refusals = [answer.refusal for answer in answers if answer.refusal]
        # A user's prompts are each refused alone. A task needs all the answers of its own round.
        is_refused = len(refusals) == len(answers) or (refusals and item.queries[0].is_from_task)
        self._advance(item, refusals[0] if is_refused else [a.result for a in answers])

    def _drop(self, part: _Part) -> None:
        part.item.parts.remove(part)
        if part.number != part.item.number:
            self.session.finish(part.number)

    def _advance(self, item: _Item, reply: list[Any] | Exception | None) -> None:
        """Resume a task with `reply`, until it waits for queries or subtasks, or has ended."""
        item.queries, item.answers, item.sent = [], {}, 0
        try:
            with self._working():
                asked, prepared = self._next_queries(item.task, reply)
        except StopIteration as end:
            self._end(item, Outcome(end.value, None, item.failure))
        except Exception as error:
            self._end(item, Outcome(None, error, item.failure))
        else:
            if isinstance(asked, _Subtasks):
                item.unbegun = asked.tasks
                self._branching.append(item)
            else:
                item.queries = asked
                self._send(item, item.number, prepared)

    def _branch(self, item: _Item) -> None:
        """Begin the item's next subtask if it has room, or resume it once they have all ended."""
        if item.unbegun is None or item.running >= self._most_subtasks:
            return
        if (task := next(item.unbegun, None)) is not None:
            item.children.append(child := _Item(next(self._numbers), task, item))
            item.running += 1
            self._branching.appendleft(item)
            self._advance(child, None)
        elif not item.running:
            children, item.children, item.unbegun = item.children, [], None
            if children and all(child.failure for child in children):
                item.failure = children[0].failure
            self._advance(item, [child.outcome for child in children])

    def _send_more(self, item: _Item) -> None:
        """Check and send the item's next part. If that fails, so do all its queries."""
        try:
            with self._working():
                queries = item.queries[item.sent : item.sent + _LATER_PART]
                prepared = list(map(self._model.prepare, queries))
        except Exception as error:
            for part in list(item.parts):
                self._drop(part)
            self._advance(item, error)
        else:
            # To the session it is another item, as it is no later round of this one.
            self._send(item, next(self._numbers), prepared)

    def _send(self, item: _Item, number: int, prepared: list[Any]) -> None:
        item.parts.add(part := _Part(item, number, item.sent, len(prepared)))
        item.sent += len(prepared)
        self._unanswered += len(prepared)
        if item.sent < len(item.queries):
            self._sending.appendleft(item)

        def hear(index: int, answer: Answer) -> None:
            self._arrived.put((part, index, answer))
            self._wake()

        self.session.submit(number, prepared, hear, None)

    def _next_queries(
        self, task: Task[Any], reply: Any
    ) -> tuple[list[Query] | _Subtasks, list[Any]]:
        """Resume a task until it yields queries. Return them, and the first part as prepared."""
        while True:
            queries = _resumed(task, reply)
            if isinstance(queries, _Subtasks):
                return queries, []
            try:
                if queries:
                    return queries, list(map(self._model.prepare, queries[:_FIRST_PART]))
                reply = []
            except Exception as error:
                reply = error

    def _end(self, item: _Item, outcome: Outcome[Any]) -> None:
        item.outcome = outcome
        self.session.finish(item.number)
        if item.parent:
            item.parent.running -= 1
            self._branching.appendleft(item.parent)
            return
        self._finished += 1
        if self._total > 1:
            self._watcher.progressed(self._finished, self._total)


def _raise_if_all_failed(outcomes: list[Outcome[Any]]) -> None:
    """If the model failed for every item, its own exception says most, and no result is lost."""
    if outcomes and all(outcome.failure for outcome in outcomes):
        raise_failure(outcomes[0].failure)


def raise_failure(failure: BaseException | None) -> None:
    """Raise what went wrong in a model. A server that is out of reach only spoils the outputs."""
    if failure and not isinstance(failure, ModelUnavailable):
        raise failure
