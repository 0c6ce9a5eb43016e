"""Small constraints whose work could grow without bound. Each function makes one."""

from tokenrail import Choice, Grammar, JsonSchema, Regex, StructuralTag


def gbnf(rule, depth, last="[0-9a-f]"):
    """`rule` has N for the rule below it."""
    rules = "".join(f"p{at} ::= {rule.replace('N', f'p{at + 1}')}\n" for at in range(depth))
    return Grammar(f'root ::= "<" p0 ">"\n{rules}p{depth} ::= {last}')


def lark(rule, depth, last="/[0-9a-f]/", name="p", more=""):
    rules = "".join(f"{name}{at}: {rule.replace('N', f'{name}{at + 1}')}\n" for at in range(depth))
    return Grammar(f'start: "<" {name}0 ">"\n{rules}{name}{depth}: {last}\n{more}')


def nested(wrap, depth, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def regex(form, depth, inner="[0-9a-f]"):
    return Regex(nested(lambda part: form.replace("N", part), depth, inner))


def schema(wrap, depth, last=None):
    """`wrap` is given a reference to the level below it."""
    levels = {f"d{at}": wrap({"$ref": f"#/$defs/d{at + 1}"}) for at in range(depth)}
    return JsonSchema({"$ref": "#/$defs/d0", "$defs": levels | {f"d{depth}": last or {}}})


def tag(wrap, depth, inner=None):
    return StructuralTag({"format": nested(wrap, depth, inner or json_part({"type": "integer"}))})


def json_part(inner, **options):
    return {"type": "json_schema", "json_schema": inner, **options}


def tagged(content):
    return [{"begin": "<", "content": content, "end": ">"}]


def fields(count, member, **others):
    return {"type": "object", "properties": {f"k{at}": member for at in range(count)}, **others}


def keys(count):
    return [f"k{at}" for at in range(count)]


def words(count, form):
    return [form.replace("N", str(at)) for at in range(count)]


RECURSIVE = '"(" root ")" | ""'

# These get their masks.
MASKED = {
    "optionals": lambda: gbnf("N? N?", 13),
    "optionals in Lark": lambda: lark("[N] N?", 40),
    "stars": lambda: gbnf("N* N*", 40),
    "recursive optionals": lambda: gbnf("N? N?", 40, RECURSIVE),
    "counts of optionals": lambda: regex("(?:N?){2}", 40),
    "count of counts": lambda: Regex("(?:(?:(?:a{0,1000}){1000}){1000})?b"),
    "separated tags": lambda: tag(
        lambda inner: {"type": "tags_with_separator", "tags": tagged(inner), "separator": ","}, 40
    ),
    "optional properties": lambda: schema(lambda ref: fields(2, ref), 60),
}

# These get their masks, or a ConstraintError.
COSTLY = {
    "optionals with text": lambda: gbnf('N? "a"? N?', 30),
    "two kinds of optionals": lambda: gbnf('(N "a"?)? ("b"? N)?', 30),
    "stars with text": lambda: gbnf('N* "a"? N*', 30),
    "alternations": lambda: gbnf('N "a" | N "b" | "a" N', 60),
    "alternations of runs": lambda: gbnf('N "a" | N "b"', 60, "[a-z]{1,9}"),
    "doubling": lambda: gbnf("N N", 21),
    "doubling of runs": lambda: gbnf('N "," N', 40, "[a-z]{0,9}"),
    "doubling of nothing": lambda: gbnf("N N", 60, '"a"? [a-z]{0,9}'),
    "recursive doubling": lambda: gbnf("N N", 60, '"(" root ")" | "a"'),
    "long chain": lambda: gbnf('N "a"?', 3000),
    "empty rounds": lambda: gbnf("N{0,1000} N{0,999}", 300, RECURSIVE),
    "many callers": lambda: Grammar(
        "root ::= " + " | ".join(words(8000, '"a" root "N"')) + ' | "b"'
    ),
    "many long parts": lambda: Grammar("root ::= " + "a " * 3000 + '\na ::= "a"{1000000} root?'),
    "lazy rules": lambda: Grammar("root ::= a0\n" + "\n".join(words(2000, 'aN[lazy] ::= "N"'))),
    "blanks in a count": lambda: Grammar('root ::= "a"{' + " " * 100_000 + "x"),
    "terminals": lambda: lark('N? "a"? N?', 30, name="P"),
    "lazy terminals": lambda: lark("N N", 40, "/a+?/", name="P"),
    "ignored text": lambda: lark("N? N?", 30, more='%ignore " "'),
    "word boundaries": lambda: lark("N? N?", 30, r'/\w+\b/ | "(" start ")"'),
    "templates": lambda: Grammar('start: f{g}\nf{x}: "a" | f{(x x | x)}\ng: "(" g ")" | "b"'),
    "open token names": lambda: Grammar("start: " + "<[a> " * 40_000),
    "open classes in Lark": lambda: Grammar("start: /" + "[" * 90_000 + "/"),
    "substrings": lambda: Grammar('start: %regex {"substring_chars": "' + "ab" * 5000 + '"}'),
    "regex stars": lambda: regex("(?:Na?)*b?", 90),
    "regex counts": lambda: regex("(?:N,?){2,9}", 12),
    "regex optionals": lambda: Regex("a?b?" * 10_000),
    "lookaheads": lambda: regex("(?:(?=N)[a-z]|(?!a).)*", 30),
    "atomic groups": lambda: regex("(?>(?:aN){1,9}|b)", 30),
    "subsets": lambda: Regex("(?=.*a.{30}$)(?!.*[ab].{30}$).*"),
    "open classes": lambda: Regex("[" * 90_000),
    "properties of Unicode": lambda: Regex(r"\p{L}" * 19_000),
    "wide classes": lambda: Regex("".join(rf"[\w{chr(0x2190 + at)}]?" for at in range(9000))),
    "ignored case": lambda: Regex(
        "(?i)" + "".join(f"[a-{chr(0xC000 + at)}]" for at in range(5000))
    ),
    "anchors": lambda: Regex("^" * 90_000),
    "choices": lambda: Choice(words(20_000, "<N>")),
    "anyOf": lambda: schema(lambda ref: {"anyOf": [ref, ref | {"minimum": 1}]}, 60),
    "allOf": lambda: schema(lambda ref: {"allOf": [ref, {"anyOf": [ref, fields(1, ref)]}]}, 60),
    "oneOf": lambda: schema(lambda ref: {"oneOf": [ref, {"not": ref}, {"items": ref}]}, 60),
    "if": lambda: schema(lambda ref: {"if": ref, "then": fields(1, ref), "else": {"not": ref}}, 60),
    "unevaluated": lambda: schema(
        lambda ref: {"anyOf": [ref, fields(2, ref), ref], "unevaluatedProperties": False}, 8
    ),
    "required properties": lambda: schema(lambda ref: fields(2, ref, required=keys(2)), 60),
    "wide and required": lambda: schema(lambda ref: fields(900, ref, required=keys(900)), 3),
    "tuples": lambda: schema(lambda ref: {"type": "array", "items": ref, "minItems": 30}, 4),
    "indented tuples": lambda: schema(
        lambda ref: {"type": "array", "items": ref, "minItems": 1},
        100,
        {"type": "array", "minItems": 200_000},
    ).replace(whitespace="indented"),
    "unique arrays": lambda: schema(
        lambda ref: {"type": "array", "items": ref, "minItems": 9, "uniqueItems": True},
        6,
        {"type": "integer"},
    ),
    "contains": lambda: JsonSchema({"type": "array", "contains": {}, "minContains": 1_500_000}),
    "wide anyOf": lambda: schema(lambda ref: {"anyOf": [ref] * 140}, 4, {"minimum": 1}),
    "wide oneOf": lambda: JsonSchema({"oneOf": [False] * 20_000 + [{}]}),
    "enums": lambda: schema(
        lambda ref: {"allOf": [ref], "anyOf": [{"minLength": at} for at in range(15)]},
        2,
        {"enum": words(20_000, "aN")},
    ),
    "excluded numbers": lambda: JsonSchema({"type": "number", "not": {"enum": [*range(9000)]}}),
    "negated tuple": lambda: JsonSchema({"not": {"prefixItems": [{"const": 1}] * 9000}}),
    "patterned keys": lambda: JsonSchema(
        fields(
            2000,
            {},
            patternProperties=dict.fromkeys(words(300, "aN.*b"), True),
            required=keys(2000),
        )
    ),
    "dynamic references": lambda: JsonSchema(
        {"$dynamicAnchor": "a", "anyOf": [{}, *[fields(1, {"$dynamicRef": "#a"})] * 3000]}
        | {"required": ["k0"]}
    ),
    "open pattern": lambda: JsonSchema({"pattern": "[" * 90_000}),
    "repeated tags": lambda: tag(
        lambda inner: {"type": "repeat", "min": 0, "max": 900, "content": inner}, 40
    ),
    "required tags": lambda: tag(
        lambda inner: {
            "type": "triggered_tags",
            "tags": tagged(inner),
            "triggers": ["<"],
            "at_least_one": True,
        },
        40,
    ),
    "many triggers": lambda: StructuralTag(
        {"type": "dispatch", "rules": [[t, {"type": "any_text"}] for t in words(3000, "<N>")]}
    ),
    "many schemas": lambda: StructuralTag(
        {
            "type": "sequence",
            "elements": [
                json_part({"type": "number", "not": {"enum": [*range(at, at + 300)]}})
                for at in range(150)
            ],
        }
    ),
    "XML": lambda: StructuralTag(
        json_part(
            schema(lambda ref: fields(9, ref, required=keys(2)), 19).source, style="cohere_xml"
        )
    ),
}
