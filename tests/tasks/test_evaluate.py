"""`evaluate`: matching, scores and thresholds."""

import asyncio
import datetime
import decimal
import json
import random
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from tests.support import SMOL, write_lines
from tokenrail import AsyncLLM, FieldReport, Output, Quote, RequestError
from tokenrail.tasks.evaluate import scored
from tokenrail.tasks.examples import checked_pairs, schema_of_record
from tokenrail.tasks.thresholds import Judged, threshold_for


class Item(pydantic.BaseModel):
    name: str
    price: decimal.Decimal | None = None
    count: int = 1


class Order(pydantic.BaseModel):
    buyer: str | None = None
    kind: Literal["a", "A"] | None = None
    at: datetime.datetime | None = None
    is_paid: bool | None = None
    total: float | None = None
    tags: list[str] = []
    amounts: list[int] = []
    point: tuple[int, int] | None = None
    items: list[Item] = []


def report_on(pairs, record=Order):
    """Each pair has an expected record and what was found, which is None for a failure."""
    schema = schema_of_record(record)
    expected = [data for _, data in checked_pairs(schema, [("", e) for e, _ in pairs], "Case")]
    outputs = [
        Output(json.dumps(found), [], "stop", valid=found is not None, source="text")
        for _, found in pairs
    ]
    return scored(schema, expected, outputs, [])


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_scikit_learn_on_flat_records(seed):
    chance, names = random.Random(seed), ["a", "b", "c"]
    record = pydantic.create_model("Flat", **dict.fromkeys(names, (str | None, None)))
    records = [
        {name: chance.choice("xyz") for name in names if chance.random() < 0.7} for _ in range(80)
    ]
    pairs = list(zip(records[:40], records[40:], strict=True))
    report = report_on(pairs, record)
    for name, score in [("", report), *report.fields.items()]:
        sets = [[k + v for k, v in each.items() if name in ("", k)] for each in records]
        marks = MultiLabelBinarizer().fit_transform(sets)
        theirs = precision_recall_fscore_support(marks[:40], marks[40:], average="micro")[:3]
        assert (score.precision, score.recall, score.f1) == pytest.approx(theirs)
        assert score.interval[0] < score.f1 < score.interval[1]


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ({"buyer": "Lea\n Roth"}, {"buyer": "LEA ROTH"}),
        ({"buyer": "Zoe\u0308 ﬁx"}, {"buyer": "Zoë fix"}),
        ({"buyer": "", "tags": []}, {"buyer": None}),
        ({"total": 12}, {"total": 12.0}),
        ({"at": "2024-05-03T12:00:00+02:00"}, {"at": "2024-05-03T10:00:00Z"}),
        ({"tags": ["x", "y"]}, {"tags": ["Y", "x", "x"]}),
        (Order(items=[Item(name="Tea", price="4.50")]), {"items": [{"name": "tea", "price": 4.5}]}),
        (
            {"items": [{"name": "Tea", "price": 1}, {"name": "Tea", "price": 2}]},
            {"items": [{"name": "Tea", "price": "2.0"}, {"name": "Tea", "price": 1, "count": 1}]},
        ),
    ],
)
def test_what_a_person_would_call_the_same_is_right(expected, found):
    report = report_on([(expected, found)])
    assert (report.f1, report.mistakes) == (1.0, [])


@pytest.mark.parametrize(
    ("expected", "found", "mistakes"),
    [
        ({"kind": "a"}, {"kind": "A"}, [("kind", "a", "A")]),
        ({"buyer": "007"}, {"buyer": "7"}, [("buyer", "007", "7")]),
        ({"is_paid": False}, {}, [("is_paid", False, None)]),
        ({"total": 0}, {}, [("total", 0, None)]),
        ({"amounts": [5, 5]}, {"amounts": [5]}, [("amounts", 5, None)]),
        ({"point": [1, 2]}, {"point": [2, 1]}, [("point", 1, 2), ("point", 2, 1)]),
        ({"tags": ["x"]}, {"tags": ["y"]}, [("tags", None, "y"), ("tags", "x", None)]),
        (
            {"items": [{"name": "Tea", "price": 1}, {"name": "Bun", "price": 2, "count": 3}]},
            {"items": [{"name": "Bun", "price": 1, "count": 3}, {"name": "Tea", "price": 1}]},
            [("items.price", 2, 1)],
        ),
        ({"buyer": "Lea"}, None, [("buyer", "Lea", None)]),
    ],
)
def test_mistakes(expected, found, mistakes):
    report = report_on([(expected, found)])
    assert [(each.field, each.expected, each.found) for each in report.mistakes] == mistakes
    assert report.failed == ([0] if found is None else [])


def test_two_spellings_that_the_class_makes_one_value_of_are_the_same():
    class Card(pydantic.BaseModel):
        number: Annotated[str, pydantic.AfterValidator(lambda text: text.replace("-", ""))]
        amount: decimal.Decimal
        tip: int = 0

    class Payment(pydantic.BaseModel):
        by: Card | Item
        site: pydantic.HttpUrl
        takes: datetime.timedelta
        is_paid: bool
        currency: str | None = "EUR"

    found = {
        "by": {"number": "12-34", "amount": 4},
        "site": "https://example.com",
        "takes": "PT90M",
    }
    expected = Payment(**found, is_paid=True).model_dump(mode="json", exclude={"currency"})
    report = report_on([(expected | {"is_paid": "yes"}, found | {"is_paid": True})], Payment)
    assert (report.mistakes, report.right) == ([], 7)


def test_a_list_of_records_is_scored_as_a_whole_and_by_its_fields():
    report = report_on([({"items": [{"name": "Tea", "price": 1}]}, {"items": [{"name": "Tea"}]})])
    scores = {name: report.fields[name].f1 for name in ("items", "items.name", "items.price")}
    assert scores == {"items": 0.8, "items.name": 1.0, "items.price": 0.0}


def test_the_interval_covers_the_true_score_and_leaves_doubt_after_few_cases():
    chance = random.Random(0)
    runs = [[("a", "a" if chance.random() < 0.8 else "A") for _ in range(40)] for _ in range(100)]
    intervals = [report_on(pairs, Literal["a", "A"]).interval for pairs in runs]
    assert sum(low <= 0.8 <= high for low, high in intervals) >= 90
    assert np.mean([high - low for low, high in intervals]) < 0.3
    assert report_on([("a", "a")] * 3, Literal["a", "A"]).interval[0] < 0.6


def judged(seed, cases, per_case):
    """A case's values are right or wrong together, as often as their confidence says."""
    generator = np.random.default_rng(seed)
    confidences = generator.beta(6, 1, cases)
    verdicts = generator.random(cases) < confidences
    return [
        Judged(case, float(confidence), bool(is_right))
        for case, (confidence, is_right) in enumerate(zip(confidences, verdicts, strict=True))
        for _ in range(per_case)
    ]


@pytest.mark.parametrize("per_case", [1, 4])
def test_a_threshold_holds_on_new_values_as_often_as_it_promises(per_case):
    kept, shares = [], []
    for seed in range(60):
        threshold = threshold_for(0.9, judged(seed, 500, per_case))
        if threshold.confidence is not None:
            new = judged(1000 + seed, 500, per_case)
            kept.append(np.mean([v.is_right for v in new if v.confidence >= threshold.confidence]))
            shares.append(threshold.share)
    assert len(kept) > 40 and np.mean(shares) > 0.35
    assert np.mean(np.array(kept) >= 0.9) >= 0.95


def test_a_threshold_lets_just_its_share_pass():
    values = [Judged(at, 1 - at / 7000, at < 300) for at in range(400)]
    threshold = threshold_for(0.9, values)
    passed = sum(value.confidence >= threshold.confidence for value in values)
    assert 280 < passed < 333 and threshold.share == passed / 400
    assert f"at least {threshold.confidence} " in str(threshold) and "95% cert" in str(threshold)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([], "too few. They gave 0 values"),
        ([Judged(at, 0.99, True) for at in range(20)], "too few. They gave 20 values"),
        ([Judged(at, None, True) for at in range(500)], "no confidence"),
        ([Judged(at, 1.0, at % 2 == 0) for at in range(500)], "wrong too often"),
    ],
)
def test_with_nothing_to_promise_it_says_why(values, reason):
    threshold = threshold_for(0.9, values)
    assert (threshold.confidence, threshold.share) == (None, 0) and reason in str(threshold)


def test_a_threshold_for_one_field():
    schema = schema_of_record(Order)
    fields = {"/buyer": FieldReport(0.5), "/total": FieldReport(0.9)}
    outputs = [Output('{"buyer": "x", "total": 1}', [], "stop", valid=True, fields=fields)] * 100
    report = scored(schema, [{"buyer": "x", "total": 2}] * 100, outputs, [])
    assert report.threshold(0.9).confidence is None
    assert report.threshold(0.9, "buyer").confidence == 0.5
    with pytest.raises(RequestError, match="Did you mean 'buyer'"):
        report.threshold(0.9, "buyr")
    with pytest.raises(RequestError, match="between 0 and 1"):
        report.threshold(95)


class Booking(pydantic.BaseModel):
    city: Quote | None = pydantic.Field(None, description="Name of the city")


def test_on_a_real_model(smol, tmp_path):
    (file := tmp_path / "a.txt").write_text("We need 3 seats in Kyoto")
    cases = [(file, Booking(city="Kyoto")), ("TWO  for Oslo", {"city": "for"}), ("", {})]
    report = smol.evaluate(cases, Booking, examples=[("Two for Oslo", {"city": "Oslo"})])
    (mistake,) = report.mistakes
    assert (mistake.case, mistake.found, mistake.source[slice(*mistake.span)]) == (
        1,
        "Oslo",
        "Oslo",
    )
    assert (report.f1, report.failed, report.also_examples) == (0.5, [2], [1])
    assert "examples too: 2." in str(report) and "the text is empty" in str(report)


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ([], "no cases"),
        ([("a", {}), "b"], "Case 2 is 'b'"),
        ([("a", {}), ("b", {"town": "b"})], "Case 2 is not a valid record: it has 'town'"),
    ],
)
def test_a_bad_case_is_named(tiny_folder, cases, message):
    with pytest.raises(RequestError, match=message):
        asyncio.run(AsyncLLM(tiny_folder).evaluate(cases, Booking))


def test_the_command(cli, tmp_path):
    (cases := tmp_path / "cases.csv").write_text(
        "\ufeffrequest;city\r\nWe need 3 seats in Kyoto;Kyoto\r\nTwo for Oslo <b>;Two\r\n"
    )
    examples = write_lines(tmp_path / "e.jsonl", [{"request": "Two for Oslo <b>", "city": "Oslo"}])
    schema, page = json.dumps(Booking.model_json_schema()), tmp_path / "mistakes.html"
    flags = ["-m", SMOL, "--schema", schema, "--extract", "request", "--examples", examples]
    report = json.loads(cli("eval", cases, *flags, "--json", "--review", page).stdout)
    assert (report["f1"], report["fields"]["city"]["recall"]) == (0.5, 0.5)
    assert report["also_examples"] == [1] and "too few" in report["threshold"]["reason"]
    assert report["mistakes"][0]["source"] == "Two for Oslo <b>"
    assert "expected 'Two', and got 'Oslo'" in page.read_text()
    assert "Kyoto" not in page.read_text()
    assert "Give --schema" in cli("eval", cases, "-m", SMOL).stderr
