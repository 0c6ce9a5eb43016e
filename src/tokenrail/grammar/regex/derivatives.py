"""A term's transitions: for each character, the term that the rest of the text must match."""

from tokenrail.grammar.regex import charsets, counts, terms
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Kind, Term
from tokenrail.pacing import checkpoint

Edges = list[tuple[Charset, Term]]
# The BEHIND charsets that hold the previous character. None is the start of the text.
Previous = frozenset[Charset] | None
# The ways to read one character, which may overlap, and what the rest of the text must match for
# the term to read none.
_Form = tuple[Edges, Term]
_STEPS_PER_UNIT = 8


def edges(term: Term) -> Edges:
    """Transitions on disjoint charsets. A target may still turn out to match nothing."""
    known = term.memo.get("edges")
    if known is None:
        previous, inner = term.args if term.kind is Kind.AFTER else (None, term)
        known = _determinise(_form(inner, previous)[0])
        if inner.behind:
            split = by_previous(known, tuple(inner.behind))
            known = [(chars, terms.after(holders & to.behind, to)) for chars, to, holders in split]
        term.memo["edges"] = known
    return known


def overlapping_edges(term: Term) -> Edges:
    """Transitions whose charsets may overlap, which are cheaper to find than `edges`."""
    return edges(term) if term.behind or term.kind is Kind.AFTER else _form(term, None)[0]


def is_final(term: Term) -> bool:
    if term.is_basic:
        return term.least == 0
    previous, inner = term.args if term.kind is Kind.AFTER else (None, term)
    return matches_end(inner, previous)


def matches(term: Term, text: str) -> bool:
    checkpoint(len(text) // 4)
    for point in map(ord, text):
        if term is NOTHING or term is EVERYTHING:
            break
        if len(known := edges(term)) > _STEPS_PER_UNIT:
            checkpoint(len(known) // _STEPS_PER_UNIT)
        term = next((to for chars, to in known if charsets.contains(chars, point)), NOTHING)
    return is_final(term)


def step(term: Term, previous: Previous) -> _Form:
    """Transitions on disjoint charsets, and what the rest must match for `term` to end here."""
    steps, condition = _form(term, previous)
    return _determinise(steps), condition


def by_previous(
    known: Edges, watched: tuple[Charset, ...]
) -> list[tuple[Charset, Term, frozenset[Charset]]]:
    """The same transitions, split by which of `watched` hold their characters."""
    return [
        (charset, known[members[0]][1], frozenset(watched[at - len(known)] for at in members[1:]))
        for charset, members in charsets.partition((*(chars for chars, _ in known), *watched))
        if members[0] < len(known)
    ]


def _determinise(steps: Edges) -> Edges:
    if len(steps) < 2:
        return [step for step in steps if step[1] is not NOTHING]
    targets: dict[Charset, list[Term]] = {}
    for charset, target in steps:
        targets.setdefault(charset, []).append(target)
    groups = list(targets.values())
    merged: dict[Term, Charset] = {}
    for charset, members in charsets.partition(tuple(targets)):
        target = counts.either([target for index in members for target in groups[index]])
        merged[target] = charsets.of(merged[target] + charset) if target in merged else charset
    return [(charset, target) for target, charset in merged.items() if target is not NOTHING]


def matches_end(term: Term, previous: Previous) -> bool:
    if term.is_basic:
        return term.least == 0
    if term.kind is Kind.ALT:
        checkpoint(len(term.args) // _STEPS_PER_UNIT)
        return any(matches_end(option, previous) for option in term.args)
    condition = _form(term, previous)[1]
    return condition is not NOTHING and matches_end(condition, previous)


def _form(term: Term, previous: Previous) -> _Form:
    key = previous if term.behind else None
    form = term.memo.get(key)
    if form is None:
        checkpoint()
        form = term.memo[key] = _derive(term, previous)
    if len(form[0]) > _STEPS_PER_UNIT:
        # Whoever asks for the steps goes through them all.
        checkpoint(len(form[0]) // _STEPS_PER_UNIT)
    return form


def _when(holds: bool) -> Term:
    return EVERYTHING if holds else NOTHING


def _derive(term: Term, previous: Previous) -> _Form:
    args = term.args
    match term.kind:
        case Kind.CHARS:
            return [(args[0], EMPTY)], NOTHING
        case Kind.CAT:
            return _derive_chain(term, previous)
        case Kind.ALT:
            checkpoint(len(args) // _STEPS_PER_UNIT)
            forms = [_form(option, previous) for option in args]
            steps = dict.fromkeys(step for steps, _ in forms for step in steps)
            return list(steps), terms.either(*[condition for _, condition in forms])
        case Kind.REPEAT:
            return _derive_repeat(args[0], args[1], args[2], previous)
        case Kind.AND:
            return _intersect(args, previous), _when(all(matches_end(a, previous) for a in args))
        case Kind.NOT:
            known = _determinise(_form(args[0], previous)[0])
            others = charsets.complement(charsets.of(r for chars, _ in known for r in chars))
            flipped = [(charset, terms.negate(target)) for charset, target in known]
            flipped += [(others, EVERYTHING)] if others else []
            return flipped, _when(not matches_end(args[0], previous))
        case Kind.AHEAD:
            return [], args[0]
        case Kind.BEHIND:
            return [], _when(args[1] if previous is None else args[0] in previous)
        case Kind.STATE:
            return args[1], _when(args[0])
        case Kind.MULTIPLE:
            return _derive_multiple(*args)
    return [], EVERYTHING


def _derive_chain(term: Term, previous: Previous) -> _Form:
    steps: Edges = []
    condition, passed = EVERYTHING, 0
    while term is not EMPTY and condition is not NOTHING:
        passed += 1
        head, term = term.args if term.kind is Kind.CAT else (term, EMPTY)
        head_steps, head_condition = _form(head, previous)
        onward = [(charset, terms.pair(rest, term)) for charset, rest in head_steps]
        steps += _guard(condition, onward, previous)
        if head_condition is not EVERYTHING:
            condition = terms.both(condition, head_condition)
    if passed > 1:
        checkpoint(passed // 4)
        # Parts that can be empty lead to the same step in many ways.
        steps = list(dict.fromkeys(steps))
    return steps, condition


def _derive_repeat(body: Term, low: int, high: int | None, previous: Previous) -> _Form:
    body_steps, condition = _form(body, previous)
    fewer = None if high is None else high - 1
    tail = terms.repeat(body, max(low - 1, 0), fewer)
    steps = [(charset, terms.pair(rest, tail)) for charset, rest in body_steps]
    if low > 1 and condition is not NOTHING:
        # The rounds that are still owed may all match nothing, here.
        tail = terms.repeat(body, 0, fewer)
        onward = [(charset, terms.pair(rest, tail)) for charset, rest in body_steps]
        steps += _guard(condition, onward, previous)
    return steps, condition if low else EVERYTHING


def _guard(condition: Term, steps: Edges, previous: Previous) -> Edges:
    """`steps`, each carrying what `condition` still asks of the text after its character."""
    if condition is EVERYTHING or not steps:
        return steps
    conditions = _determinise(_form(condition, previous)[0])
    checkpoint(len(conditions) * len(steps) // _STEPS_PER_UNIT)
    return [
        (shared, terms.pair(terms.ahead(owed), target))
        for owed_chars, owed in conditions
        for charset, target in steps
        if (shared := charsets.intersect(charset, owed_chars))
    ]


def _intersect(operands: tuple[Term, ...], previous: Previous) -> Edges:
    known = [edge for operand in operands for edge in _determinise(_form(operand, previous)[0])]
    return [
        (charset, terms.both(*[known[index][1] for index in members]))
        for charset, members in charsets.partition(tuple(chars for chars, _ in known))
        if len(members) == len(operands)
    ]


def _derive_multiple(modulus: int, places: int, remainder: int, places_read: int) -> _Form:
    def step(character: str, remainder: int, places_read: int) -> tuple[Charset, Term]:
        target = terms.multiple(modulus, places, remainder % modulus, places_read)
        return charsets.of_text(character), target

    if places_read == places:
        steps = [step("0", remainder, places)]
    else:
        read = places_read + (places_read >= 0)
        steps = [step(str(digit), remainder * 10 + digit, read) for digit in range(10)]
    if places_read < 0:
        steps += [step("-", remainder, -1), step(".", remainder, 0)]
    return steps, _when(remainder * 10 ** (places - max(places_read, 0)) % modulus == 0)
