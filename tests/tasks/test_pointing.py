"""Pointing at numbers and dates: on scripted scores, on real models, and behind a server."""

import json
import math
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

import tokenrail
from benchmarks.pointing_set.generate import cases_of, templates
from tests.models.mock_server import MockServer
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.mentions.find import find_mentions
from tokenrail.models.base import Abilities
from tokenrail.tasks.findings import FieldGroup, Place, fields_of
from tokenrail.tasks.naming import context_of
from tokenrail.tasks.pointing import PointingFinder
from tokenrail.types.query import Query
from tokenrail.types.results import Output, Result
from tokenrail.types.sampling import SamplingParams

SCORES = Abilities(1, can_probe=True, can_score=True)
MASKS = Abilities(1, can_probe=True)
AMOUNT = (Decimal | None, None)


def finder_of(fields, examples=(), instructions=None):
    shape = record_shape(root_of(tokenrail.JsonSchema(pydantic.create_model("Record", **fields))))
    return PointingFinder(FieldGroup(fields_of(shape), (), list(examples), instructions))


def find(finder, text, chances=None, abilities=SCORES, asked=None, **where):
    """Run a finder on a scripted model.

    `chances` has each field's chance of writing some values. The model names a mention by a field
    only if the field's name stands beside it.
    """

    def chance(query, label):
        if query.beginning.startswith("Text:"):
            return 0.5 if label in query.beginning.lower() else 1e-4
        return (chances or {}).get(query.beginning.split('"')[-2], {}).get(label.strip(' "'), 0.02)

    query = Query("", sampling=SamplingParams(temperature=0), source=text)
    place = Place(abilities, query, where.pop("document", text), **where)
    task, results = finder.find(place), None
    try:
        while True:
            queries = task.send(results)
            (asked if asked is not None else []).extend(queries)
            scores = [[math.log(chance(q, label)) for label in q.goal.labels] for q in queries]
            results = [Result([], [Output("", [], "stop", value=each)]) for each in scores]
    except StopIteration as end:
        return end.value


def values(findings):
    """What was settled, and "open" for what the model may write freely."""
    return {name: "open" if f.rule is True else f.rule["const"] for name, f in findings.items()}


def report(finding):
    return finding.reports(finding.rule["const"])[""]


def test_it_takes_numbers_dates_and_times_and_nothing_else():
    taken = [int, float | None, Decimal, date, time, datetime | date, list[int], set[date]]
    others = [str, bool, int | str, Literal[1, 2], list[str], dict[str, int], tuple[int, date]]
    fields = {f"f{at}": (kind, ...) for at, kind in enumerate(taken + others)}
    assert finder_of(fields).names == list(fields)[: len(taken)]


@pytest.mark.parametrize(
    ("kind", "words", "value"),
    [
        (Decimal, "1.234,50", "1234.50"),
        (Decimal, "12345678901234567.89", "12345678901234567.89"),
        (float, "1.234,50", 1234.5),
        (int, "twelve", 12),
        (int, "1.250", 1250),
        (Annotated[float, pydantic.Field(ge=0)], "-5.5", 5.5),
        (Annotated[float, pydantic.Field(gt=0, lt=0.9)], "12%", 0.12),
        (Annotated[float, pydantic.Field(description="In millions")], "2.5 million", 2.5),
        (float, "2.5 million", 2_500_000),
        (date, "07.05.2014", "2014-05-07"),
        (Annotated[date, pydantic.Field(gt=date(2014, 6, 1))], "07/05/2014", "2014-07-05"),
        (time, "3 pm", "15:00:00"),
        (datetime, "7 May 2014 at 3 pm", "2014-05-07T15:00:00"),
        (pydantic.AwareDatetime, "7 May 2014", datetime(2014, 5, 7, tzinfo=UTC).isoformat()),
    ],
)
def test_a_value_is_parsed_from_its_span(kind, words, value):
    text = f"The mark is {words} now"
    finding = find(finder_of({"mark": (kind | None, None)}), text)["mark"]
    assert finding.rule == {"const": value} and text[slice(*report(finding).span)] == words


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (int, "12.5"),
        (Annotated[int, pydantic.Field(le=100)], "250"),
        (Annotated[Decimal, pydantic.Field(decimal_places=1)], "12.55"),
        (Annotated[date, pydantic.Field(lt=date(2000, 1, 1))], "7 May 2014"),
        (date, "tomorrow"),
    ],
)
def test_what_the_schema_forbids_is_no_candidate(kind, words):
    assert find(finder_of({"mark": (kind | None, None)}), f"Mark: {words}")["mark"].is_absent


def test_a_date_with_its_time_is_not_taken_for_midnight():
    chances = {"sent": {"2014-05-07T00:00:00": 0.5}}
    found = find(finder_of({"sent": (datetime, ...)}), "Sent 7 May 2014, 15:30", chances)
    assert values(found) == {"sent": "2014-05-07T15:30:00"}


def test_a_field_is_absent_unless_the_words_around_a_mention_fit_it():
    finder = finder_of({"rent": AMOUNT, "deposit": AMOUNT})
    found = find(finder, "Parking: 40\nRent: 900", {"deposit": {"40": 0.3}})
    assert values(found) == {"rent": "900", "deposit": None}


def test_a_model_that_is_sure_needs_no_such_words():
    found = find(finder_of({"rent": AMOUNT}), "It is 900.", {"rent": {"900": 0.95}})
    assert values(found) == {"rent": "900"}


def test_fields_compete_for_a_mention_unless_an_example_shares_one():
    fields, text = {"net": AMOUNT, "gross": AMOUNT}, "The net and gross price: 90"
    chances = {"net": {"90": 0.2}, "gross": {"90": 0.4}}
    found = find(finder_of(fields), text, chances)
    assert values(found) == {"net": None, "gross": "90"}
    assert report(found["gross"]).confidence < 0.8
    sharing = finder_of(fields, [("Both are 5", {"net": "5", "gross": "5.00"})])
    assert values(find(sharing, text, chances)) == {"net": "90", "gross": "90"}


def test_the_span_is_the_mention_that_fits_and_spans_has_all():
    found = find(finder_of({"total": AMOUNT}), "Cash: 7.00\nTotal: 7.00\nTip: 1.00")
    assert report(found["total"]).span == (18, 22)
    assert report(found["total"]).spans == ((6, 10), (18, 22))


def test_the_whole_document_settles_a_part_and_else_the_confidence_is_low():
    finder, part = finder_of({"due": (date | None, None)}), "Due: 07/05/2014"
    assert report(find(finder, part)["due"]).confidence < 0.65
    found = find(finder, part, document=f"Sent 12/25/2013\n{part}")
    assert values(found) == {"due": "2014-07-05"} and report(found["due"]).confidence > 0.85


def test_a_year_may_come_from_the_instructions_but_never_from_an_example():
    fields, examples = {"due": (date | None, None)}, [("Due 1 June 2019", {"due": "2019-06-01"})]
    found = find(finder_of(fields, examples), "Due 3 May")
    assert values(found) == {"due": "2000-05-03"} and report(found["due"]).confidence < 0.25
    found = find(finder_of(fields, examples, "Today is 2 April 2024."), "Due 3 May")
    assert values(found) == {"due": "2024-05-03"}


def test_examples_show_which_form_of_a_number_is_wanted():
    finder = finder_of({"tax": (float | None, None)}, [("Tax: 7%", {"tax": 0.07})])
    assert values(find(finder, "Tax: 19%")) == {"tax": 0.19}


def test_an_item_takes_its_value_from_its_window_and_its_own_line():
    text, asked = "Tea 3.50\nCake 4.00\nJam 1.20", []
    finder, before = finder_of({"price": (Decimal, ...)}), '{"items": [{"name": "Cake", '
    chances = {"price": {"3.50": 0.3, "4.00": 0.2, "1.20": 0.5}}
    found = find(finder, text, chances, asked=asked, before=before, window=(0, 18), anchor=(9, 13))
    assert values(found) == {"price": "4.00"} and asked[0].beginning == f'{before}"price":'


def test_what_is_judged_or_computed_is_left_to_the_model():
    fields = {
        "people": (int, ...),
        "born": (date, ...),
        "stars": (Annotated[int, pydantic.Field(ge=1, le=5)] | None, None),
        "words": (int | None, None),
    }
    finder = finder_of(fields, [("Good soup", {"words": 2})])
    found = find(finder, "Ann and Bo loved their 3 weeks", {"people": {"3": 0.3}})
    assert set(values(found).values()) == {"open"}
    assert found["people"].reports(2)[""].span is None
    assert found["people"].reports(3)[""].span == (23, 24)


@pytest.mark.parametrize(("null_for_no_field", "value"), [(0.99, "open"), (0.1, None)])
def test_only_a_model_that_can_say_null_may_work_out_an_optional_value(null_for_no_field, value):
    chances = {
        "days": {"2": 0.001, "null": 0.001},
        "unrelated_serial_number": {"null": null_for_no_field},
    }
    found = find(finder_of({"days": (int | None, None)}), "It takes two weeks", chances)
    assert values(found) == {"days": value}


def test_a_list_is_narrowed_to_the_mentions_and_equal_items_take_them_in_turn():
    finder = finder_of({"sizes": (list[int], ...)})
    finding = find(finder, "Sizes 4, 9 and 4")["sizes"]
    assert finding.rule["items"]["enum"] == [4, 9, None] and finding.rule["maxItems"] == 3
    reports = finding.reports([4, 4])
    assert (reports["/0"].span, reports["/1"].span) == ((6, 7), (15, 16))
    assert values(find(finder, "No sizes")) == {"sizes": []}


def test_a_model_that_cannot_score_gets_the_candidates_as_its_rule():
    fields = {"due": (date | None, None), "fee": (Decimal | None, None), "people": (int, ...)}
    found = find(finder_of(fields), "Gebühr: 1.234,50 €", abilities=MASKS)
    assert found["due"].is_absent and found["people"].rule is True
    assert found["fee"].rule == {"enum": ["1234.50", 1234.5, None]}
    assert found["fee"].reports(1234.5)[""].span == (8, 16)


@pytest.mark.parametrize(
    ("text", "context"),
    [
        ("We met. The fee is 12 euros. Bye.", "The fee is 12 euros"),
        ("TAX\n0.50\nTOTAL :\nRM\n12\nCASH", "TOTAL : RM 12"),
        ("TEL 8070\n12\nCASH", "12"),
        ("Customer no. 12", "Customer no. 12"),
    ],
)
def test_a_mention_is_shown_with_the_nearest_words(text, context):
    assert context_of(text, (text.index("12"), text.index("12") + 2)) == context


def test_the_generated_documents_mention_each_expected_value_at_its_span():
    for kind, template in templates("train").items():
        for case in cases_of(template, 10, kind):
            mentions = find_mentions(case.text)
            for name, value in case.expected.items():
                own = [each for each in mentions if each.span[0] in range(*case.spans[name])]
                exact = value if isinstance(value, date) else Decimal(str(value))
                assert exact in [r.value for each in own for r in each.readings], case.text


class Terms(pydantic.BaseModel):
    notice_days: int | None = pydantic.Field(None, description="Notice period in days")
    fee: Decimal | None = pydantic.Field(None, description="Monthly fee")
    start_date: date | None = pydantic.Field(None, description="Start date")


def test_a_real_model_points_and_invents_nothing(smol):
    texts = ["The kitchen is shared.", "Start date: 07.05.2014\nMonthly fee: 1.234,50 €\nRoom: 12"]
    nothing, some = smol.extract(texts, Terms)
    assert nothing.value == Terms()
    assert some.value == Terms(fee=Decimal("1234.50"), start_date=date(2014, 5, 7))
    assert texts[1][slice(*some.fields["/fee"].span)] == "1.234,50"


def test_even_random_weights_copy_nothing_from_an_example(tiny):
    class Sheet(Terms):
        days: list[date] = []

    example = ("From 3 May 2019, 30 days", {"notice_days": 30, "days": ["2019-05-03"]})
    (output,) = tiny.extract("Closed on 25.12.2014", Sheet, examples=[example])
    assert output.value.notice_days != 30 and set(output.value.days) <= {date(2014, 12, 25)}


def test_a_servers_values_get_their_spans():
    server = MockServer([json.dumps({"notice_days": 14, "fee": 1234.5, "start_date": None})])
    try:
        llm = tokenrail.LLM("m", base_url=server.url, api_key="none")
        (output,) = llm.extract("Zwei Wochen Frist, 1.234,50 €", Terms)
    finally:
        server.stop()
    assert output.value == Terms(notice_days=14, fee=Decimal("1234.5"))
    assert (output.fields["/fee"].span, output.fields["/notice_days"].span) == ((19, 27), None)
