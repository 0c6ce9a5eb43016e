"""Finding and reading mentions. Babel's and num2words's writing is the oracle where it can be."""

import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
from babel import dates, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words

from tokenrail import pacing
from tokenrail.mentions.conventions import Conventions
from tokenrail.mentions.find import find_mentions


def found(text, kind):
    """The words and the likeliest value of each mention that is not in doubt."""
    mentions = [each for each in find_mentions(text) if each.kind == kind]
    return [(text[slice(*each.span)], each.value) for each in mentions if each.plausibility >= 0.5]


def readings(text, words):
    (mention,) = [each for each in find_mentions(text) if text[slice(*each.span)] == words]
    return {reading.value: reading.weight for reading in mention.readings}


@pytest.mark.parametrize(
    ("text", "words", "value"),
    [
        ("Summe: 1.234,50 €", "1.234,50", "1234.50"),
        ("Total: $1,234.50.", "1,234.50", "1234.50"),
        ("Le total est de 1 234,50 €", "1 234,50", "1234.50"),
        ("CHF 1'234.50", "1'234.50", "1234.50"),
        ("₹12,34,567", "12,34,567", "1234567"),
        ("RM2.10 S", "2.10", "2.10"),
        ("TAX .12", ".12", "0.12"),
        ("السعر ١٢٣٫٥", "١٢٣٫٥", "123.5"),
        ("价格１２３元", "１２３", "123"),
        ("It was -4.5 at night", "-4.5", "-4.5"),
        ("Refund: -$12.00", "-$12.00", "-12.00"),
        ("Loss\t(1,200.00)\n", "(1,200.00)", "-1200"),
        ("Rabatt 3,50-", "3,50-", "-3.50"),
        ("a rate of 7.5%", "7.5%", "7.5"),
        ("sales of $2.5 million", "2.5 million", "2500000"),
        ("Der Umsatz ist 3 Mrd. Euro", "3 Mrd", "3000000000"),
        ("it pays $80k", "80k", "80000"),
        ("the room is 5 m wide", "5", "5"),
        ("add 1½ cups", "1½", "1.5"),
        ("about 6.02e23", "6.02e23", "6.02e23"),
        ("a table for two", "two", "2"),
        ("We have twenty-one of them", "twenty-one", "21"),
        ("within thirty (30) days of it", "thirty (30)", "30"),
        ("我们要三百五十个", "三百五十", "350"),
    ],
)
def test_a_number_is_read_with_its_sign_and_scale(text, words, value):
    assert found(text, "number")[0] == (words, Decimal(value))


@pytest.mark.parametrize(
    ("before", "words", "value"),
    [
        ("It is", "one and a half million", "1500000"),
        ("It is", "2 and a quarter\nbillion", "2250000000"),
        ("It is", "Two-and-a-half", "2.5"),
        ("It is", "two and three quarters", "2.75"),
        ("It is", "two and one-half percent (2.5%)", "2.5"),
        ("It is", "two-thirds", "0.666667"),
        ("It is", "half a million", "500000"),
        ("It is", "three quarters of a million", "750000"),
        ("It is", "two million and a half", "2500000"),
        ("It is", "one and a half hundred thousand", "150000"),
        ("It is", "one point five million", "1500000"),
        ("It is", "five lakh", "500000"),
        ("It is", "1½ million", "1500000"),
        ("It is", "3/4 million", "750000"),
        ("Das sind", "anderthalb Millionen", "1500000"),
        ("Das sind", "zweieinhalb Millionen", "2500000"),
        ("Das ist", "eine halbe Million", "500000"),
        ("Le prix est", "un million et demi", "1500000"),
        ("El precio es", "medio millón", "500000"),
        ("El precio es", "1,5 mil millones", "1500000000"),
        ("Il prezzo è", "un milione e mezzo", "1500000"),
        ("Não é", "um milhão e meio", "1500000"),
        ("Het is niet", "tweeënhalf miljoen", "2500000"),
        ("Det er", "halvanden million", "1500000"),
    ],
)
def test_a_fraction_its_whole_and_its_scale_are_one_number(before, words, value):
    assert found(f"{before} {words}.", "number") == [(words, Decimal(value))]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("the other half of the quarter", []),
        ("we sold 20 and a quarter of them broke", [20]),
        ("in 2019 and a half year later", [2019]),
        ("for 2 and a half-day tour", [2]),
        ("we have 2 and\n\nhalf are gone", [2]),
        ("on the media million is a word", [1_000_000]),
    ],
)
def test_a_fraction_s_word_in_another_phrase_changes_no_number(text, values):
    assert [value for _, value in found(text, "number")] == values


@pytest.mark.parametrize(
    ("text", "words", "value"),
    [
        ("Datum: 07.05.2014", "07.05.2014", date(2014, 5, 7)),
        ("2014-05-07", "2014-05-07", date(2014, 5, 7)),
        ("DATE: 25/12/18", "25/12/18", date(2018, 12, 25)),
        ("DATE: 12/25/98", "12/25/98", date(1998, 12, 25)),
        ("on the 3rd day of May, 2014", "3rd day of May, 2014", date(2014, 5, 3)),
        ("on the third of May 2014", "third of May 2014", date(2014, 5, 3)),
        ("Room 12 May 3, 2014", "May 3, 2014", date(2014, 5, 3)),
        ("Room 12 May 13, 2014", "May 13, 2014", date(2014, 5, 13)),
        ("Sept. 30th, 2021", "Sept. 30th, 2021", date(2021, 9, 30)),
        ("05 MAR 2018 18:24", "05 MAR 2018", date(2018, 3, 5)),
        ("05-Mar-18", "05-Mar-18", date(2018, 3, 5)),
        ("le 1er août 2020", "1er août 2020", date(2020, 8, 1)),
        ("signed on 3\r\nMay 2014", "3\r\nMay 2014", date(2014, 5, 3)),
        ("二〇一四年五月七日", "二〇一四年五月七日", date(2014, 5, 7)),
        ("결제일 21. 11. 23.", "21. 11. 23", date(2021, 11, 23)),
        ("le sept mai 2020", "sept mai 2020", date(2020, 5, 7)),
        ("In 2019 we met on 3 May", "3 May", date(2019, 5, 3)),
    ],
)
def test_a_date_is_read(text, words, value):
    assert found(text, "date") == [(words, value)]


@pytest.mark.parametrize(
    "text", ["31/02/2014", "45 May", "13/13/2014", "version 1.2.10", "10.0.0.12", "these 3 may go"]
)
def test_what_only_looks_like_a_date_is_none(text):
    assert found(text, "date") == []


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("3–7 May 2014", [date(2014, 5, 3), date(2014, 5, 7)]),
        ("May 3-7, 2014", [date(2014, 5, 3), date(2014, 5, 7)]),
        ("from 28 December to 2 January 2015", [date(2014, 12, 28), date(2015, 1, 2)]),
    ],
)
def test_both_ends_of_a_range_are_dates(text, days):
    assert [value for _, value in found(text, "date")] == days


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("09:28PM", time(21, 28)),
        ("at 12 a.m.", time(0)),
        ("um 14.30 Uhr", time(14, 30)),
        ("à 14h30", time(14, 30)),
        ("at seven in the evening", time(19)),
        ("by noon", time(12)),
        ("下午2点半", time(14, 30)),
        ("10:00 UTC+2", time(10, tzinfo=timezone(timedelta(hours=2)))),
    ],
)
def test_a_time_is_read(text, value):
    assert [value for _, value in found(text, "time")] == [value]


def test_a_date_and_its_time_are_also_one_mention():
    text = "Sent 2014-05-07T10:15:30Z; seen on 8 May 2014 at 3 pm."
    assert found(text, "datetime") == [
        ("2014-05-07T10:15:30Z", datetime(2014, 5, 7, 10, 15, 30, tzinfo=UTC)),
        ("8 May 2014 at 3 pm", datetime(2014, 5, 8, 15)),
    ]
    assert found(text, "number") == []


LOCALES = "en_US en_GB en_IN de_DE de_CH fr_FR es_ES it_IT pt_BR nl_NL pl_PL ru_RU sv_SE ja zh"


@pytest.mark.parametrize("locale", LOCALES.split())
def test_what_a_locale_writes_is_read_back(locale):
    rng = random.Random(locale)
    for style in ("short", "medium", "long") * 4:
        # The first of each shows the convention, which the others may need.
        days = [date(2021, 11, 23), date(2015, 1, 1) + timedelta(rng.randrange(4000))]
        amounts = [Decimal("12.5"), Decimal(rng.randrange(10**8)) / rng.choice([1, 100, 1000])]
        lines = [dates.format_date(day, style, locale) for day in days]
        lines += [numbers.format_decimal(amount, locale=locale) for amount in amounts]
        text = ";\n".join(lines)
        assert [value for _, value in found(text, "date")] == days, text
        assert [value for _, value in found(text, "number")] == amounts, text


@pytest.mark.parametrize(
    ("language", "sentence"),
    [
        ("en", "We have {} boxes"),
        ("de", "Wir haben {} Kisten"),
        ("fr", "Nous avons {} caisses"),
        ("es", "Hay {} cajas para el jefe"),
    ],
)
def test_spelled_numbers_are_read_back(language, sentence):
    for number in [*range(2, 32), *random.Random(0).sample(range(32, 1000), 20)]:
        words = num2words(number, lang=language)
        assert found(sentence.format(words), "number") == [(words, number)]


def test_a_word_is_a_number_only_in_the_documents_language():
    assert found("The fee is due once the work is done", "number") == []


@pytest.mark.parametrize(
    ("evidence", "words", "value"),
    [
        ("12,50", "1.250", 1250),
        ("12.50", "1.250", Decimal("1.25")),
        ("Die Miete ist um 14.30 Uhr fällig", "1.250", 1250),
        ("25/12/2013", "07/05/2014", date(2014, 5, 7)),
        ("12/25/2013", "07/05/2014", date(2014, 7, 5)),
        ("Le paiement est dû", "07/05/2014", date(2014, 5, 7)),
        ("3 June 1921", "25/12/19", date(1919, 12, 25)),
        ("3 June 1921", "7 July", date(1921, 7, 7)),
    ],
)
def test_the_documents_conventions_settle_a_reading(evidence, words, value):
    assert readings(f"{evidence}; {words}", words)[value] > 0.85


def test_what_stays_ambiguous_has_several_readings_or_a_low_weight():
    both = readings("07/05/2014", "07/05/2014")
    assert both.keys() == {date(2014, 5, 7), date(2014, 7, 5)} and max(both.values()) < 0.7
    assert readings("1.250", "1.250").keys() == {1250, Decimal("1.25")}
    assert readings("29 February", "29 February") == {date(2000, 2, 29): pytest.approx(0.2)}
    assert readings("May 2014", "May 2014") == {date(2014, 5, 1): pytest.approx(0.2)}


def test_a_part_is_read_by_the_conventions_of_the_whole():
    (mention, *_) = find_mentions("07/05/2014", Conventions.of("12/25/2013 and 07/05/2014"))
    assert mention.value == date(2014, 7, 5)


PIECES = [
    *"0123456789.,:/-–+ ()%$'eE\n\0\x01\ud800½٣１年月日点十万",
    "00",
    "2014",
    "May",
    "pm",
    "two",
    "Z",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_gives_mentions_in_order_within_it(text):
    mentions = find_mentions(text)
    assert [each.span[0] for each in mentions] == sorted(each.span[0] for each in mentions)
    for each in mentions:
        assert 0 <= each.span[0] < each.span[1] <= len(text)
        assert 0 < sum(reading.weight for reading in each.readings) < 1.001


@pytest.mark.parametrize("piece", ["1", "1,", "1 ", "1.1.", "3 May ", "one ", "十", " ", "9:00 "])
def test_the_work_is_linear_in_the_length(piece):
    def work(count):
        before = pacing.current_meter().work
        find_mentions(piece * count)
        return pacing.current_meter().work - before

    assert work(800) <= 4.4 * work(200) + 8


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Discount 1 -50.00 -50.00", ["1", "-50", "-50"]),
        ("pages 5 -10", ["5", "10"]),
        ("T-shirt 2 M $15.00", ["2", "15"]),
        ("Cable 3 m €4.50", ["3", "4.5"]),
        ("a $15 T-shirt at a $90 B&B", ["15", "90"]),
        ("sales of 3 M € and $5m-a-year", ["3e6", "5e6"]),
        ("3万5000円と1億2000万円", ["35000", "12e7"]),
        ("about 2 hundred of them", ["200"]),
        ("1.1 Der Preis ist 1.250 € und das ist\n1.2 Nicht zu viel", ["1.1", "1250", "1.2"]),
    ],
)
def test_a_number_takes_only_its_own_sign_scale_and_parts(text, values):
    assert [value for _, value in found(text, "number")] == list(map(Decimal, values))


def test_citations_say_nothing_of_the_decimal_mark():
    text = "It is known [1,2] and shown [3,4] that there were 1,250 of them in the end."
    assert found(text, "number")[-1] == ("1,250", 1250)


@pytest.mark.parametrize(
    ("text", "kind", "values"),
    [
        ("٢٠١٤/٠٥/٠٧", "date", [date(2014, 5, 7)]),
        ("２０１４／０５／０７", "date", [date(2014, 5, 7)]),
        ("28/12 to 03/01/2015", "date", [date(2015, 1, 3)]),
        ("14:30:15 -0500", "time", [time(14, 30, 15, tzinfo=timezone(timedelta(hours=-5)))]),
        ("12 at night, 1 at night, 11 at night", "time", [time(0), time(1), time(23)]),
        ("7:30-9:30 pm", "time", [time(19, 30), time(21, 30)]),
        ("2-4 pm or 11 to 1 pm", "time", [time(14), time(16), time(11), time(13)]),
    ],
)
def test_dates_and_times_as_people_write_them(text, kind, values):
    assert [value for _, value in found(text, kind)] == values


def test_a_range_in_figures_may_begin_in_the_year_before():
    assert find_mentions("28/12 to 03/01/2015")[0].value == date(2014, 12, 28)
    assert find_mentions("3/28 to 04/02/2015")[0].value == date(2015, 3, 28)
