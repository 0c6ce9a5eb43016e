import json
import warnings
from typing import Literal

import pydantic
import pytest

from tokenrail import Quote
from tokenrail.tasks.extract import Extraction

TEXT = "A well-\nknown agree-\r\nment with Harbour\r\n  Lane, in Porto"


class Deal(pydantic.BaseModel):
    name: Quote | None = None
    parties: list[Quote] = []
    city: Quote | Literal["abroad"] = "abroad"
    shares: dict[Quote, int] = {}
    note: str = ""


def shown(record, kind=Deal):
    prompt = Extraction(kind, [(TEXT, record)]).readers.prompt
    return json.loads(prompt.about("").split("JSON: ")[1].partition("\n")[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("Harbour\r\n  Lane", "Harbour Lane"),
        ("Harbour\nLane ", "Harbour Lane"),
        ("agree-\r\nment", "agreement"),
        ("well-known agreement", "well-known agreement"),
    ],
)
def test_a_quote_is_shown_as_the_model_is_to_write_it(given, plain):
    record = {"name": given, "parties": [given], "city": "abroad", "note": "a\nb"}
    assert shown(record) == record | {"name": plain, "parties": [plain]}
    assert record["name"] == given and shown(given, Quote) == plain


def test_a_rule_may_ask_for_the_sources_own_spelling():
    schema = {"type": "string", "x-quote": True, "pattern": "\n"}
    assert shown("Harbour\r\n  Lane", schema) == "Harbour\r\n  Lane"


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"name": "Lisbon"}, "'Lisbon' at #/name"),
        ({"name": ""}, "'' at #/name"),
        ({"parties": ["Porto", "porto", "Port"]}, "'porto' at #/parties/1, 'Port' at #/parties/2"),
        ({"shares": {"Lisbon": 1}}, "Lisbon"),
    ],
)
def test_a_quote_that_is_not_in_its_text_gives_a_warning(record, named):
    with pytest.warns(UserWarning, match=f"Example 1 .*{named}"):
        assert shown(record).items() >= record.items()


def test_a_string_that_need_not_be_a_quote_gives_none():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert shown("Lisbon", Quote | str) == "Lisbon"
    assert not caught
