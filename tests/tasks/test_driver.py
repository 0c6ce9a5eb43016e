"""The driver, on a model whose answers the test hands out."""

import itertools

import pytest

from tokenrail.errors import ModelUnavailable, RequestError
from tokenrail.models.base import Abilities, Answer, Model, Session
from tokenrail.tasks.driver import Driver, each, only, together
from tokenrail.types.query import Query
from tokenrail.types.results import Output, Result


class Desk(Model, Session):
    """It keeps each query until it is told to answer, and refuses the prompt "bad"."""

    abilities = Abilities(concurrency=2)
    from_config = None

    def __init__(self):
        self.waiting, self.finished = {}, []

    def prepare(self, query):
        if query.prompt == "bad":
            raise RequestError("It is bad.")
        return query.prompt

    def open_session(self):
        return self

    def submit(self, item, queries, on_answer, on_piece):
        self.waiting |= {prompt: (on_answer, index) for index, prompt in enumerate(queries)}

    def finish(self, item):
        self.finished.append(item)

    def answer(self, prompt, **trouble):
        on_answer, index = self.waiting.pop(prompt)
        on_answer(index, Answer(Result([], [Output(prompt.upper(), [], "stop")]), **trouble))


def asks(*steps):
    texts = []
    for prompts in steps:
        texts += [result.outputs[0].text for result in (yield list(map(Query, prompts)))]
    return "".join(texts)


def ready(outcomes):
    """Those that come before the driver has to wait."""
    return list(itertools.takewhile(lambda outcome: outcome is not None, outcomes))


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def driver(desk):
    return Driver(desk, lambda: None)


def test_no_item_waits_for_another_and_outcomes_keep_their_order(desk, driver):
    outcomes = driver.outcomes([asks("a", "b"), asks("cd", "", "e")])
    assert not ready(outcomes) and set(desk.waiting) == set("acd")
    desk.answer("d"), desk.answer("c")
    assert not ready(outcomes) and set(desk.waiting) == set("ae")
    desk.answer("e"), desk.answer("a")
    assert not ready(outcomes) and desk.finished == [1]
    desk.answer("b")
    assert [outcome.value for outcome in outcomes] == ["AB", "CDE"]


def test_only_a_window_of_tasks_is_under_way(desk, driver):
    outcomes = driver.outcomes(asks([str(number)]) for number in itertools.count())
    ready(outcomes)
    window = len(desk.waiting)
    assert 2 < window < 100
    for number in range(300):
        desk.answer(str(number))
        assert [each.value for each in ready(outcomes)] == [str(number)]
        assert len(desk.waiting) == window


def test_a_large_task_is_prepared_as_the_window_has_room(desk, driver):
    prompts = [f"{number}a" for number in range(500)]
    outcomes, most = driver.outcomes([asks(prompts)]), 0
    while not (done := ready(outcomes)):
        most = max(most, len(desk.waiting))
        desk.answer(max(desk.waiting))
    assert most < 100 and done[0].value == "".join(prompts).upper()


def test_a_late_bad_query_ends_its_task_at_once_and_no_other(desk, driver):
    outcomes = driver.outcomes([asks([*map(str, range(200)), "bad"]), asks("z")])
    while not (done := ready(outcomes)):
        desk.answer(next(iter(desk.waiting)))
    assert isinstance(done[0].error, RequestError) and "199" in desk.waiting
    while not (done := ready(outcomes)):
        desk.answer(next(iter(desk.waiting)))
    assert done[0].value == "Z" and sorted(desk.finished) == list(range(len(desk.finished)))


def test_whatever_is_wrong_with_an_item_ends_it_alone(desk, driver):
    def broken():
        yield [Query("x")]
        raise KeyError("a bug")

    def recovers(prompt):
        try:
            yield [Query(prompt)]
        except RequestError as error:
            return str(error)

    tasks = [asks(["y", "bad"]), broken(), recovers("bad"), recovers("late"), asks("z")]
    outcomes = driver.outcomes(tasks)
    refused = ready(outcomes)
    assert "y" not in desk.waiting
    desk.answer("x"), desk.answer("late", refusal=RequestError("Too late.")), desk.answer("z")
    found = [repr(each.error) if each.error else each.value for each in [*refused, *outcomes]]
    errors = ["RequestError('It is bad.')", "KeyError('a bug')"]
    assert found == [*errors, "It is bad.", "Too late.", "Z"]


@pytest.mark.parametrize(
    ("failures", "is_raised"),
    [
        ([MemoryError()] * 2, True),
        ([MemoryError(), None], False),
        ([ModelUnavailable()] * 2, False),
    ],
)
def test_a_models_exception_is_raised_only_if_nothing_is_left(desk, driver, failures, is_raised):
    steps = driver.run(only(asks("ab")))
    next(steps)
    for prompt, failure in zip("ab", failures, strict=True):
        desk.answer(prompt, failure=failure)
    with pytest.raises(MemoryError if is_raised else StopIteration):
        next(steps)


def test_subtasks_run_a_few_at_a_time_and_each_lets_go_when_it_ends(desk, driver):
    def parent():
        outcomes = yield from each(asks([f"p{number}"]) for number in range(9))
        return [outcome.unwrap() for outcome in outcomes]

    outcomes, found = driver.outcomes([parent()]), []
    while not (found := ready(outcomes)):
        assert 0 < len(desk.waiting) <= 4
        assert len(desk.finished) == 9 - len(desk.waiting) or len(desk.waiting) == 4
        desk.answer(max(desk.waiting))
    assert found[0].value == [f"P{number}" for number in range(9)]


def test_tasks_in_step_hear_only_their_own_errors(desk, driver):
    def forgiving():
        try:
            yield from asks(["bad"])
        except RequestError:
            return "refused"

    outcomes = driver.outcomes([together([asks("a", "b"), forgiving(), asks("c")])])
    while not (found := ready(outcomes)):
        desk.answer(min(desk.waiting))
    assert found[0].value == ["AB", "refused", "C"]
