"""Structural tags, with xgrammar's built-in ones as input and xgrammar as the oracle."""

import functools
import json
import re

import numpy as np
import pytest
import xgrammar
from xgrammar import builtin_structural_tag

import tokenrail
from tests.cursor.walks import draw, uniformly
from tests.support import BYTES, SMOL, allowed_tokens, model_that_wishes, tiny_model, walks
from tokenrail import ConstraintError, StructuralTag
from tokenrail.grammar.structural.styles import STYLES

PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "unit": {"type": "string", "enum": ["c", "f"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "near": PLACE,
        "now": {"type": "boolean"},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "go", "parameters": PLACE}},
]
MODELS = sorted(builtin_structural_tag._structural_tag_registry)
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"]
MARKERS += ["<arg_value>", "</arg_value>", "<|call|>"]


class MarkerTokenizer(tokenrail.Tokenizer):
    """Bytes, and markers that are control tokens. The last of those stops an output."""

    def __init__(self):
        added = {name: 257 + at for at, name in enumerate(MARKERS)}
        token_bytes = [*(bytes([byte]) for byte in range(256)), *[None] * (1 + len(added))]
        super().__init__(token_bytes, [256, added[MARKERS[-1]]], added)

    def encode(self, text, add_special_tokens=False):
        parts = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
        return [t for p in parts for t in ([self.added_tokens[p]] if p in MARKERS else p.encode())]

    def encode_plain(self, text):
        return list(text.encode())


MARKED = MarkerTokenizer()


def tag(**own):
    return StructuralTag({"type": "structural_tag", "format": own})


@functools.cache
def peer_compiler():
    vocabulary = [*(bytes([byte]) for byte in range(256)), b"<stop>", *map(str.encode, MARKERS)]
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[256]))


def peer_mask(matcher):
    bitmask = xgrammar.allocate_token_bitmask(1, len(MARKED))
    matcher.fill_next_token_bitmask(bitmask)
    bits = np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits[: len(MARKED)])


def sampled(matcher, mask_of, accept, words, random, choices):
    """Tokens of plain text that leans to the tag's own words, or None if it does not end."""
    tokens, wish = [], []
    for _ in range(500):
        allowed = mask_of(matcher)
        if not wish or wish[0] not in allowed:
            fitting = [word for word in words if word[0] in allowed]
            is_word = fitting and random.random() < 0.6
            plain = np.intersect1d(allowed, choices)
            wish = [random.choice(plain if len(plain) else allowed)]
            wish = fitting[random.integers(len(fitting))] if is_word else wish
        token, wish = int(wish[0]), wish[1:]
        assert accept(token)
        tokens.append(token)
        if token == 256:
            return tokens
    return None


def words_of(spec, encode):
    found = re.findall(r'"(?:begin|end|value|token)": \[?("(?:[^"\\]|\\.)+")', json.dumps(spec))
    closers = [getattr(style, "after_value", '<|"|>') for style in STYLES.values()]
    closers = [closer.partition("{key}")[0] for closer in closers]
    texts = {*map(json.loads, found), *closers, '"', "}", "]", ","}
    return [[256], *(encode(text) for text in sorted(texts))]


def assert_agreement(spec, tokenizer, choices):
    own = tokenrail.compile_constraint(StructuralTag(spec), tokenizer)
    peer = peer_compiler().compile_structural_tag(spec)
    words, random, texts = words_of(spec, tokenizer.encode), np.random.default_rng(0), 0
    for _ in range(60):
        first, second = own.matcher(), xgrammar.GrammarMatcher(peer)
        mask_of = functools.partial(allowed_tokens, tokenizer=tokenizer)
        if tokens := sampled(first, mask_of, first.accept, words, random, choices):
            assert all(map(second.accept_token, tokens)), tokenizer.decode(tokens)
        first, second = own.matcher(), xgrammar.GrammarMatcher(peer)
        if theirs := sampled(second, peer_mask, second.accept_token, words, random, choices):
            assert all(map(first.accept, theirs)), tokenizer.decode(theirs)
        texts += bool(tokens) + bool(theirs)
        if texts >= 8:
            return
    pytest.fail("too few of the samples end")


# xgrammar also allows half a character, as bytes or as an escape.
PLAIN = [*(byte for byte in range(32, 127) if byte != 0x5C), 10, 256]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("choice", "reasoning"), [("auto", True), ("required", False)])
def test_a_built_in_tag_agrees_with_xgrammar(model, choice, reasoning):
    spec = xgrammar.get_model_structural_tag(model, TOOLS, choice, reasoning, max_whitespace_cnt=2)
    assert_agreement(spec.model_dump(), BYTES, PLAIN)


@pytest.mark.parametrize("model", ["qwen_3", "qwen_3_5", "glm_4_7"])
def test_a_built_in_tag_with_token_markers_agrees_with_xgrammar(model):
    spec = xgrammar.get_model_structural_tag(model, TOOLS, "required", token_markers=True)
    choices = [*range(32, 0x5C), *range(0x5D, 127), 10, *range(256, len(MARKED) - 1)]
    own = tokenrail.compile_constraint(StructuralTag(spec), MARKED)
    peer = peer_compiler().compile_structural_tag(spec)
    words, random = words_of(spec.model_dump(), MARKED.encode), np.random.default_rng(0)
    texts = 0
    for _ in range(8):
        first, mask_of = own.matcher(), functools.partial(allowed_tokens, tokenizer=MARKED)
        if tokens := sampled(first, mask_of, first.accept, words, random, choices):
            assert all(map(xgrammar.GrammarMatcher(peer).accept_token, tokens)), MARKED.decode(
                tokens
            )
            texts += 1
    assert texts


A, B = ({"type": "const_string", "value": value} for value in "ab")
CALL = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": PLACE}, "end": "</f>"}
NOTE = {"begin": "<n>", "content": {"type": "any_text"}, "end": ["</n>", "!"]}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f", "<n"], "tags": [CALL, NOTE]}
SEPARATED = {"type": "tags_with_separator", "tags": [CALL, NOTE], "separator": ","}


@pytest.mark.parametrize(
    "own",
    [
        TRIGGERED,
        TRIGGERED | {"at_least_one": True},
        TRIGGERED | {"stop_after_first": True, "excludes": ["ab"]},
        SEPARATED,
        SEPARATED | {"at_least_one": True, "stop_after_first": True},
        {"type": "tag", "begin": "[", "content": TRIGGERED, "end": "]"},
        {"type": "repeat", "min": 2, "max": 4, "content": {"type": "or", "elements": [A, B]}},
        {"type": "sequence", "elements": [{"type": "plus", "content": A}, {"type": "any_text"}]},
        {"type": "star", "content": {"type": "regex", "pattern": r"\w\d;"}},
        {"type": "optional", "content": {"type": "grammar", "grammar": 'root ::= "(" root* ")"'}},
        {"type": "dispatch", "rules": [["a", B], ["]]", A]], "excludes": ["}"]},
        {"type": "dispatch", "rules": [['"', B]], "loop": False},
        {"type": "any_text", "max_chars": 3},
        {"type": "qwen_xml_parameter", "json_schema": PARAMETERS},
        {"type": "json_schema", "json_schema": PARAMETERS, "excludes": ["}"]},
    ],
)
def test_each_format_agrees_with_xgrammar(own):
    assert_agreement({"type": "structural_tag", "format": own}, BYTES, PLAIN)


def test_the_older_form_is_read():
    structure = {"begin": "<f>", "schema": PLACE, "end": "</f>"}
    spec = {"type": "structural_tag", "structures": [structure], "triggers": ["<f"]}
    assert walks(StructuralTag(json.dumps(spec)), 'So <f>{"x": 1}</f> it is')
    assert not walks(spec, 'So <f>{"x": "1"}</f>')


HARD = {
    "type": "object",
    "properties": {
        "ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "step": {"type": "integer", "multipleOf": 1009},
        "code": {"type": "string", "pattern": r"^(\w)\1$"},
        "more": {"$ref": "#"},
    },
}


@pytest.mark.parametrize("style", STYLES)
def test_every_keyword_holds_in_every_style(style):
    constraint, write = tag(type="json_schema", json_schema=HARD, style=style), STYLES[style].write
    assert walks(
        constraint, write({"ids": [1, 2], "step": 2018, "code": "11", "more": {"ids": []}})
    )
    for wrong in [{"ids": [1, 1]}, {"step": 2019}, {"code": "12"}, {"more": {"step": 5}}]:
        assert not walks(constraint, write(wrong))


@pytest.mark.parametrize("style", ["json", *STYLES])
def test_a_tag_closes_within_its_budget(style):
    content = {"type": "json_schema", "json_schema": PARAMETERS, "style": style}
    constraint = tag(**TRIGGERED | {"tags": [CALL | {"content": content}], "at_least_one": True})
    compiled = tokenrail.compile_constraint(constraint, BYTES)
    budget = compiled.fewest_tokens() + 25
    text = draw(compiled.matcher(budget), BYTES, uniformly, 0, budget, probes=2)
    assert text is not None
    assert walks(constraint, text)


def test_a_control_token_may_stand_for_its_name_and_a_stop_token_may_end_the_tag():
    constraint = tag(type="tag", begin="<think>", content={"type": "any_text"}, end="<|call|>")
    compiled = tokenrail.compile_constraint(constraint, MARKED)
    for encode in (MARKED.encode, MARKED.encode_plain):
        assert all(map(compiled.matcher().accept, encode("<think>hm<|call|>")))
    matcher = compiled.matcher()
    assert list(allowed_tokens(matcher, MARKED)) == [ord("<"), MARKED.added_tokens["<think>"]]
    assert all(map(matcher.accept, MARKED.encode("<think>hm")))
    assert [token for token in allowed_tokens(matcher, MARKED) if token > 255] == MARKED.stop_ids[
        1:
    ]


def test_tokens_are_counted_and_not_spelled():
    two = {"type": "any_tokens", "max_tokens": 2}
    constraint = tag(type="tag", begin="", content=two, end={"type": "token", "token": "</think>"})
    assert walks(constraint, "<think>a</think>", MARKED)
    assert not walks(constraint, "abc</think>", MARKED)
    matcher = tokenrail.compile_constraint(constraint, MARKED).matcher()
    assert not all(map(matcher.accept, MARKED.encode_plain("</think>")))


def test_a_long_output_of_tokens_rolls_back():
    constraint = tag(type="token_dispatch", rules=[["<think>", A]])
    matcher = tokenrail.compile_constraint(constraint, MARKED).matcher()
    assert all(map(matcher.accept, MARKED.encode("x<think>a" * 100)))
    matcher.rollback(3 * 70 + 1)
    assert list(allowed_tokens(matcher, MARKED)) == [ord("a")]


@pytest.mark.parametrize("max_tokens", [8, 30])
def test_a_random_model_writes_the_tokens_that_a_tag_names(max_tokens):
    llm = tokenrail.LLM(tiny_model(), tokenizer=SMOL)
    opener = {"type": "token", "token": "<|im_start|>"}
    rest = {"type": "tag", "begin": opener, "content": {"type": "any_tokens"}, "end": opener}
    constraint = tag(type="sequence", elements=[A, rest, B])
    for output in llm.generate("Hi", constraint=constraint, max_tokens=max_tokens, n=3)[0].outputs:
        assert output.valid
        assert re.fullmatch(r"a<\|im_start\|>.*<\|im_start\|>b", output.text, re.DOTALL)


def test_a_tag_that_lays_out_the_reasoning_gets_the_whole_reply():
    tokenizer = tokenrail.load_tokenizer(SMOL)
    template = "{{ messages[0].content }}assistant\n{{ '' }}{# </think> #}"
    wish = "<think>hm</think>a"
    llm = tokenrail.LLM(model_that_wishes(wish, tokenizer), tokenizer=SMOL, chat_template=template)
    thought = {
        "type": "tag",
        "begin": "<think>",
        "content": {"type": "any_text"},
        "end": "</think>",
    }
    constraint = tag(type="sequence", elements=[thought, A])
    [result] = llm.chat([{"role": "user", "content": "Hi"}], constraint=constraint, temperature=0)
    assert (result.outputs[0].text, result.outputs[0].valid) == (wish, True)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"type": "any"}, "#/format: its type is 'any'"),
        ({"type": "any_text", "exclude": ["a"]}, "'exclude' is not one of its fields"),
        ({"type": "any_text", "max_tokens": 5}, "max_tokens is not supported"),
        (
            {"type": "or", "elements": [A, {"type": "regex", "pattern": "("}]},
            "elements/1: The regex",
        ),
        (TRIGGERED | {"triggers": ["<f"]}, "'<n>' must be text that starts with exactly one"),
        ({"type": "token", "token": "<nothing>"}, "'<nothing>', which the tokenizer lacks"),
        ({"type": "token", "token": 999}, "Use ids from 0 to 256"),
        ({"type": "json_schema", "json_schema": {"type": "string"}, "style": "glm_xml"}, "object"),
    ],
)
def test_a_malformed_tag_is_refused_with_its_place(own, message):
    with pytest.raises(ConstraintError, match=re.escape(message)):
        tokenrail.compile_constraint(tag(**own), BYTES)
