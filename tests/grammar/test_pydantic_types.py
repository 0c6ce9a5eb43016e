"""A type means what pydantic accepts. `validate_json` is the oracle throughout."""

import collections
import dataclasses
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
import warnings
import zoneinfo
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic as p
import pytest
from typing_extensions import TypedDict

import tokenrail
from tests.cursor.walks import draw, uniformly
from tests.support import BYTES, walks
from tokenrail import JsonSchema


def limited(kind, **limits):
    return Annotated[kind, p.Field(**limits)]


def after_validator(kind, **limits):
    return Annotated[kind, p.AfterValidator(lambda value: value), p.Field(**limits)]


def model(config=None, **fields):
    return p.create_model("Model", __config__=config, **fields)


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Cat(p.BaseModel):
    kind: Literal["cat"] = "cat"
    size: float = 0


class Dog(p.BaseModel):
    kind: Literal["dog"] = "dog"
    size: Decimal = Decimal(0)


class Point(NamedTuple):
    x: Decimal
    on: date


@dataclasses.dataclass
class Visit:
    at: datetime


class Prices(TypedDict):
    by_year: dict[int, Decimal]


Pet = Annotated[Cat | Dog, p.Field(discriminator="kind")]
NOON = datetime(2031, 5, 4, 12)
EAST = timezone(timedelta(hours=5, minutes=30))
ID = "0190c3e2-7b1a-{}abc-9def-0123456789ab"

# Each type, and values that must get through. Bytes are JSON as it is written.
TYPES = [
    (Decimal, ["4.50", b"4.50", b"-12", "0.001"]),
    (p.condecimal(max_digits=5, decimal_places=2), [b"123.45", "0.5", b"0", b"1.500"]),
    (p.condecimal(max_digits=2, decimal_places=2), [b"0.25", "0.00"]),
    (p.condecimal(max_digits=3), [b"1.25", b"999", "0.125"]),
    (p.condecimal(decimal_places=0), [b"12", b"12.0"]),
    (p.condecimal(gt=Decimal("0.1"), le=20, decimal_places=2), [b"0.11", "20", "19.99"]),
    (p.condecimal(multiple_of=Decimal("0.05"), ge=0), [b"1.15", "2.5"]),
    (p.condecimal(multiple_of=250, ge=0, le=1000), [b"750", "500"]),
    (after_validator(Decimal, gt=3, decimal_places=1), [b"3.5", "4"]),
    (after_validator(int, gt=3, multiple_of=2), [4]),
    (after_validator(str, pattern="^a+$", max_length=3), ["aa"]),
    (p.confloat(gt=0, lt=1), [0.5]),
    (p.confloat(multiple_of=0.25), [1.75]),
    (p.FiniteFloat, [1e22]),
    (p.StrictInt | p.StrictBool, [3, True]),
    (complex, ["1+2j", "-1.5"]),
    (fractions.Fraction, ["1/3", b"0.5"]),
    (p.ByteSize, ["1.5 GiB", "10kb", 12]),
    (datetime, ["2031-05-04T09:30:00", "2031-05-04 09:30", "2031-05-04T09:30:00.5+02:00"]),
    (p.NaiveDatetime, ["2031-05-04T09:30:00"]),
    (p.AwareDatetime, ["2031-05-04T09:30:00Z"]),
    (p.PastDatetime, ["1989-11-09T18:53:00", "1989-11-09T18:53:00+01:00"]),
    (p.FutureDatetime, ["2999-01-01T00:00:00Z"]),
    (limited(datetime, ge=NOON, lt=NOON + timedelta(hours=1)), ["2031-05-04T12:00:00"]),
    (limited(datetime, gt=NOON.replace(tzinfo=EAST), le=datetime(2031, 5, 9, tzinfo=UTC)), []),
    (date, ["2024-02-29"]),
    (p.PastDate, [str(date.today() - timedelta(days=1))]),
    (p.FutureDate, ["2999-01-01"]),
    (p.condate(gt=date(2020, 12, 30), le=date(2021, 1, 2)), ["2020-12-31", "2021-01-02"]),
    (time, ["09:30", "09:30:00", "09:30:00Z"]),
    (limited(time, ge=time(9), le=time(17)), ["09:00:00", "17:00:00"]),
    (timedelta, ["P1DT2H", "PT0.5S", "-P2W", "01:30:00"]),
    (limited(timedelta, gt=timedelta(0), le=timedelta(hours=2)), ["PT1H30M", "PT2H", "PT90M"]),
    (limited(timedelta, lt=timedelta(days=-1)), ["-P2D"]),
    (uuid.UUID, [ID.format(0)]),
    *[(getattr(p, f"UUID{version}"), [ID.format(version)]) for version in (1, 3, 4, 5)],
    (p.AnyUrl, ["s3://bucket/key", "mailto:a@b.org", "file:///etc/x"]),
    (p.HttpUrl, ["https://example.org", "http://localhost:8080/a/b?c=d%20e#f", "http://[::1]/"]),
    (p.FileUrl, ["file:///a/b.txt"]),
    (p.WebsocketUrl, ["wss://a.io/x"]),
    (p.PostgresDsn, ["postgresql://me:pw@db:5432,db2:5433/app"]),
    (p.RedisDsn, ["redis://10.0.0.1:6379/0"]),
    (p.MongoDsn, ["mongodb+srv://a.b.net/db"]),
    (p.KafkaDsn | p.MySQLDsn | p.AmqpDsn, ["amqp://guest@mq"]),
    (Annotated[p.AnyUrl, p.UrlConstraints(max_length=16, allowed_schemes=["https"])], []),
    (p.EmailStr, ["lea.roth+x@mail.example.org"]),
    (p.NameEmail, ["Lea Roth <lea@example.org>", "lea@example.org"]),
    (ipaddress.IPv4Address | ipaddress.IPv6Address, ["10.0.0.1", "::1"]),
    (p.IPvAnyAddress, ["10.0.0.1", "fe80::1"]),
    (p.IPvAnyInterface, ["10.0.0.1/8", "fe80::1/64"]),
    (ipaddress.IPv4Network, ["10.0.0.0/8", "192.168.1.128/25"]),
    (ipaddress.IPv6Network, ["2001:db8::/32", "fd00::/8", "::/0"]),
    (p.constr(pattern=r"^[[:upper:]]\w+$"), ["Bern", "Zürich"]),
    (p.constr(pattern=r"^[\p{Greek}&&\p{Ll}]{2}\d$"), ["αβ1"]),
    (p.constr(pattern=r"(?i)^straße|(?-i:K)\z"), ["STRAßE x", "oK"]),
    (p.constr(pattern="(?x) ^ (?<a> [a-c] ) + # letters\n \\x{2d} [^\\s\\]] $"), ["ab-é"]),
    (p.constr(pattern=r"^a.b\b"), ["a\rb c"]),
    (limited(str, pattern=re.compile(r"^(?!ab)[a-c]{2}$", re.IGNORECASE)), ["Ac"]),
    (model({"regex_engine": "python-re"}, a=limited(str, pattern=r"^([ab])\1$")), [{"a": "bb"}]),
    (p.constr(strip_whitespace=True, min_length=2, max_length=3), ["a b"]),
    (model({"str_min_length": 1, "str_max_length": 2, "str_strip_whitespace": True}, a=str), []),
    (p.conbytes(min_length=1, max_length=2), ["ab"]),
    (model({"val_json_bytes": "base64"}, a=p.conbytes(max_length=4)), [{"a": "aGk="}]),
    (model({"val_json_bytes": "hex"}, a=p.conbytes(min_length=1)), [{"a": "ff00"}]),
    (p.Base64Str, ["aGVsbG8="]),
    (p.Base64UrlBytes, ["Pz8_"]),
    (limited(p.SecretStr, min_length=3), ["abc"]),
    (limited(p.SecretBytes, max_length=2), ["ab"]),
    (p.Secret[datetime], ["2031-05-04T09:30:00"]),
    (pathlib.Path, ["a/b"]),
    (re.Pattern, ["a+"]),
    (zoneinfo.ZoneInfo, ["Europe/Oslo"]),
    (p.PaymentCardNumber, ["4242424242424242"]),
    (p.Json[list[int]], ["[1, 2]"]),
    (p.Json[Visit], ['{"at": "2031-05-04T09:30:00"}']),
    (p.Json, ['{"a": [1, "b"]}']),
    (p.JsonValue, [{"a": [None]}]),
    *[
        (limited(dict[key, bool], min_length=1), [{written: True}])
        for key, written in [
            (int, "-12"),
            (p.conint(ge=1, le=12), "12"),
            (float, "1.5"),
            (bool, "true"),
            (p.condecimal(decimal_places=1), "1.5"),
            (Level, "2"),
            (Literal["a", "b"], "b"),
            (date, "2024-02-29"),
            (p.NaiveDatetime, "2031-05-04T09:30:00"),
            (p.UUID4, ID.format(4)),
            (p.constr(pattern="^[[:lower:]]+$", max_length=2), "ab"),
            (ipaddress.IPv4Address, "10.0.0.1"),
            (int | None, "1"),
            (Any, "any"),
        ]
    ],
    (dict[tuple[int, int], int] | dict[Literal[1, "a"], int], [{}]),
    (collections.Counter[int] | collections.OrderedDict[int, str], [{"1": 2}, {"1": "a"}]),
    (collections.defaultdict[int, list[int]], [{"1": []}]),
    (p.conset(Level, min_length=2), [[2, 1]]),
    (collections.deque[Point], [[[1, "2024-02-29"]]]),
    (Prices, [{"by_year": {"2031": 1.5}}]),
    (p.conlist(Pet, min_length=1), [[{"kind": "dog"}, {"kind": "cat", "size": 1.5}]]),
    (
        model(
            a=(int, p.Field(validation_alias=p.AliasPath("n", 1))),
            b=(date, p.Field(validation_alias=p.AliasPath("m", "d"))),
            c=(int, p.Field(validation_alias=p.AliasChoices("C", "see"))),
        ),
        [{"C": 1, "n": [None, 2], "m": {"d": "2024-02-29"}}],
    ),
]


def name_of(case):
    return re.sub(r"(?:\b\w+\.|0x\w+|\w+=None|\W)+", " ", str(case[0]))[:70]


def leaning_on_ascii(allowed, text, tokenizer, random):
    """Drawn uniformly, nearly every free character would be a rare one."""
    plain = allowed[np.isin(allowed, list(b' "019.,:-+/@\\]}azT'))]
    return int(random.choice(plain if len(plain) and random.random() < 0.6 else allowed))


@pytest.mark.parametrize("case", TYPES, ids=name_of)
def test_whatever_the_masks_allow_the_type_accepts(case, seeds=range(16)):
    kind, values = case
    adapter, constraint = p.TypeAdapter(kind), JsonSchema(kind, whitespace="spaced")
    for value in values:
        text = value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
        adapter.validate_json(text)
        assert walks(constraint, text), text
    compiled = tokenrail.compile_constraint(constraint, BYTES)
    for seed in seeds:
        budget = compiled.fewest_tokens() + 8 + seed % 4 * 12
        choose = leaning_on_ascii if seed % 3 else uniformly
        text = draw(compiled.matcher(max_tokens=budget), BYTES, choose, seed, budget, probes=0)
        with warnings.catch_warnings(action="ignore"):
            adapter.validate_json(text)
            constraint.value_of(text)


def test_a_random_model_writes_a_record_of_many_types(tiny):
    record = model(**{f"f{index}": kind for index, (kind, _) in enumerate(TYPES[::9])})
    for output in tiny.generate("x", constraint=record, n=4, seed=0, max_tokens=400)[0].outputs:
        assert output.valid, output.error
        record.model_validate_json(output.text)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Decimal, "1234567890.123456789", "Decimal('1234567890.123456789')"),
        (int | Decimal | None, "4.50", "Decimal('4.50')"),
        (float | Decimal, "4.50", "4.5"),
        (list[Pet], '[{"kind": "dog", "size": 0.10}]', "[Dog(kind='dog', size=Decimal('0.10'))]"),
        (Prices, '{"by_year": {"1": 1.0}}', "{'by_year': {1: Decimal('1.0')}}"),
        (tuple[Decimal, Any, str], '[0.10, 0.10, "0.10"]', "(Decimal('0.10'), 0.1, '0.10')"),
        (fractions.Fraction, "0.1", "Fraction(1, 10)"),
    ],
)
def test_a_decimal_never_goes_through_a_float(kind, text, expected):
    assert repr(JsonSchema(kind).value_of(text)) == expected


def test_a_pattern_that_only_the_schema_has_keeps_its_meaning():
    kind = limited(str, json_schema_extra={"pattern": "^(?!ab)[ab]{2}$"})
    assert walks(kind, '"ba"') and not walks(kind, '"ab"')


def test_the_keyword_means_nothing_in_a_raw_schema():
    assert walks({"type": "string", "x-pydantic": {"type": "date"}}, '"any"')
