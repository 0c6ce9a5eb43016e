"""Fill the templates of train.toml and test.toml with seeded values.

A template is a kind of document, with its fields and with distractors: numbers and dates that no
field asks for. Each has a sentence and a line of a form, in four languages. A document has each
field two times in three, and two of the distractors. The schema is in English for all.
"""

import datetime
import random
import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from babel import dates, numbers
from num2words import num2words

CURRENCIES = {"en_US": "USD", "en_GB": "GBP", "de_DE": "EUR", "fr_FR": "EUR", "es_ES": "EUR"}
_LANGUAGES = ("en", "de", "fr", "es")
_TYPES = {"money": Decimal, "count": int, "measure": float, "percent": float, "date": datetime.date}


class Case(NamedTuple):
    locale: str
    text: str
    # Only the fields that the text has, and where each value's own characters stand.
    expected: dict[str, Any]
    spans: dict[str, tuple[int, int]]


def templates(split: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{split}.toml").read_text(encoding="utf-8"))


def record_of(template: dict[str, Any]) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {
        name: (
            _TYPES[field["value"].split()[0]] | None,
            pydantic.Field(None, description=field["description"]),
        )
        for name, field in template["fields"].items()
    }
    return pydantic.create_model("Record", **fields)


def cases_of(template: dict[str, Any], count: int, seed: str) -> list[Case]:
    """The documents take the locales in turn. A greater `count` only adds to them."""
    locales = list(CURRENCIES)
    return [
        _case(template, locales[number % len(locales)], random.Random(f"{seed} {number}"))
        for number in range(count)
    ]


def _case(template: dict[str, Any], locale: str, rng: random.Random) -> Case:
    language, is_form = locale[:2], rng.random() < 0.5
    writer = _Writer(locale, rng, may_spell=not is_form)
    lines = [(name, field) for name, field in template["fields"].items() if rng.random() < 2 / 3]
    lines += [(None, distractor) for distractor in rng.sample(template["distractors"], 2)]
    rng.shuffle(lines)
    text, expected, spans = template["title"][_LANGUAGES.index(language)] + "\n", {}, {}
    for name, line in lines:
        value, written = writer.draw(*line["value"].split())
        before, after = line[language][is_form].split("{}")
        if name:
            start = len(text + before)
            expected[name], spans[name] = value, (start, start + len(written))
        text += before + written + after + ("\n" if is_form else " ")
    return Case(locale, text.strip(), expected, spans)


class _Writer:
    """Draws the values of one document, and writes them as its locale does."""

    def __init__(self, locale: str, rng: random.Random, may_spell: bool) -> None:
        self._locale, self._rng, self._may_spell = locale, rng, may_spell
        self._today = datetime.date(2012, 1, 1) + datetime.timedelta(rng.randrange(5000))
        self._date_format = rng.choice(["short", "medium", "long"])

    def draw(self, kind: str, low: str = "0", high: str = "0") -> tuple[Any, str]:
        """A value of that kind in that range, and its words."""
        rng, locale = self._rng, self._locale
        whole = rng.randint(int(low), int(high))
        if kind == "date":
            day = self._today + datetime.timedelta(whole)
            return day, dates.format_date(day, self._date_format, locale)
        if kind == "money":
            amount = whole + Decimal(rng.choice([0, 50, rng.randrange(100)])) / 100
            written = numbers.format_currency(amount, CURRENCIES[locale], locale=locale)
            is_round = amount == whole and rng.random() < 0.7
            return amount, re.sub(r"[.,]00(?!\d)", "", written) if is_round else written
        if kind == "percent":
            rate = whole + rng.choice([0, 0, 0.5])
            written = numbers.format_decimal(rate, locale=locale)
            return rate, written + ("%" if locale.startswith("en") else " %")
        if kind == "measure":
            measure = round(whole + rng.randrange(10) / 10, 1)
            return measure, numbers.format_decimal(measure, "0.0", locale)
        if kind == "count":
            if self._may_spell and whole <= 30 and rng.random() < 0.5:
                return whole, num2words(whole, lang=locale[:2])
            return whole, numbers.format_decimal(whole, locale=locale)
        if kind == "phone":
            return None, f"0{rng.randint(10, 99)} {rng.randint(1000, 9999)} {rng.randint(10, 9999)}"
        return None, rng.choice(["", "A-", "2024/"]) + str(rng.randint(1000, 99999))
