"""What both engines' plugins are asked for, with an independent judge of each."""

import json
import re

import jsonschema
import numpy as np
import transformers

from tests.support import EXTRACTION, SMOL

STOP = 2
UNIQUE = {"type": "array", "items": {"enum": [1, 2, 3, 4]}, "minItems": 3, "uniqueItems": True}
CALL = {"begin": "<call>", "schema": UNIQUE, "end": "</call>"}
TAG = {"structures": [CALL], "triggers": ["<call>"], "at_least_one": True}


def judge_of(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def _has_good_calls(text):
    calls = re.findall("<call>(.*?)</call>", text, re.DOTALL)
    return calls and all(map(judge_of(UNIQUE), calls))


# Each kind's name, its constraint, a budget, and its judge.
CASES = [
    ("json", json.dumps(UNIQUE), 20, judge_of(UNIQUE)),
    *(
        ("json", json.dumps(each["schema"]), 48, judge_of(each["schema"]))
        for each in EXTRACTION[:2]
    ),
    ("regex", r"[a-z]+@[a-z]+\.com", 7, re.compile(r"[a-z]+@[a-z]+\.com").fullmatch),
    (
        "grammar",
        'root ::= "(" root ")" | [a-z]+',
        9,
        lambda text: text.count("(") == text.count(")"),
    ),
    ("grammar", 'start: /[0-9]+/ "!"', 5, re.compile("[0-9]+!").fullmatch),
    ("structural_tag", json.dumps(TAG), 30, _has_good_calls),
]


def thinking_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def allowed_in(words):
    return np.flatnonzero(np.unpackbits(np.asarray(words).view(np.uint8), bitorder="little"))
