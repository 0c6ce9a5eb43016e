"""All that tokenrail knows about how a model converses: declared by a plugin, or else derived."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenrail.chat import response_template
from tokenrail.chat.call_ids import ID_FORMS
from tokenrail.chat.derive_calls import derive_calls
from tokenrail.chat.derive_format import derive_format
from tokenrail.chat.dummy_chats import ANSWER, FIRST, KEYS, RESULT, SECOND, USER, DummyChats, Render
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.types.reply_format import LONGEST_GAP, ReplyFormat

THINK_MARKERS = ("<think>", "</think>")
_INSTRUCTION, _OTHER = "Qxinstruction", "Qxother"


@dataclass(frozen=True)
class Family:
    """How a model writes reasoning and calls, and what its template shows of a conversation."""

    # None if the model has a syntax of its own that is not known.
    syntax: ToolSyntax | None
    format: ReplyFormat = field(default_factory=ReplyFormat)
    id_form: str = ID_FORMS[0]
    arguments_as_text: bool = False
    # What the template shows of a conversation. `history.py` says the rest in other ways.
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    shows_system: bool = True
    shows_later_system: bool = True
    shows_developer: bool = True
    # Several calls in one message.
    shows_parallel_calls: bool = True
    # The text of a message that has calls: without reasoning, and with it.
    shows_text_beside_calls: tuple[bool, bool] = (True, True)
    # A result that no call stands for.
    shows_lone_results: bool = True
    shows_mapping_results: bool = True
    shows_list_results: bool = True
    shows_user_after_results: bool = True
    # The roles that may not have two turns in a row.
    alternating_roles: tuple[str, ...] = ()
    # Whether an assistant's message must have a field of reasoning, if only an empty one.
    needs_reasoning: bool = False
    # The end of a prompt that a history may not repeat, such as an open marker of reasoning.
    opening: str = ""


def declared_family(syntax: ToolSyntax, think_markers: tuple[str, str] | None) -> Family:
    """The family of a tokenizer that states its own syntax."""
    return Family(
        syntax, ReplyFormat(*think_markers, may_open=True) if think_markers else ReplyFormat()
    )


def derive_family(
    render: Render, source: str | None, stops: Iterable[str], think_markers: tuple[str, str] | None
) -> Family:
    """Find a family by rendering made-up conversations with its template.

    `source` is the template's text, or None where code writes the prompt.
    """
    dummies = DummyChats(render, stops)
    if think_markers is None and source and THINK_MARKERS[1] in source:
        think_markers = THINK_MARKERS
    is_used = think_markers is not None and (source is None or think_markers[1] in source)
    if (prompt := dummies.whole([USER], True)) is None:
        # It may need options of its own, so only its text says anything.
        layout = ReplyFormat(*think_markers) if think_markers else ReplyFormat()
        return Family(None, layout, shows_developer=source is None or "developer" in source)
    shows_tools, syntax, shows_calls = SECOND in prompt, None, False
    layout = derive_format(dummies, think_markers if is_used else None, is_used)
    for id_form, arguments_as_text in itertools.product(ID_FORMS, (False, True)):
        dummies.id_form, dummies.arguments_as_text = id_form, arguments_as_text
        arguments = {KEYS[0]: ANSWER}
        reply = dummies.reply("", "", arguments) or dummies.reply("", ANSWER, arguments) or ""
        if KEYS[0] in reply:
            shows_calls = True
            layout = derive_format(dummies, think_markers if is_used else None, is_used)
            if derived := derive_calls(dummies, layout):
                syntax, layout = derived
                break
    else:
        dummies.id_form, dummies.arguments_as_text = ID_FORMS[0], False
    if think_markers and not layout.think_close:
        layout = dataclasses.replace(
            layout, think_open=think_markers[0], think_close=think_markers[1]
        )
    # A template that shows tools and no calls leaves the syntax to what the model has learnt.
    has_own_calls = shows_calls or (shows_tools and not _asks_for_default(prompt))
    family = Family(
        syntax or (None if has_own_calls else ToolSyntax()),
        layout,
        dummies.id_form,
        dummies.arguments_as_text,
        shows_tools,
        shows_calls,
    )
    plain = [[USER, dummies.message(ANSWER, thought), USER] for thought in ("", ANSWER)]
    needs_reasoning = not dummies.shows(plain[0], ANSWER) and dummies.shows(plain[1], ANSWER)
    family = dataclasses.replace(family, needs_reasoning=needs_reasoning, opening=dummies.opening())
    return _with_roles(_with_results(family, dummies), dummies, source)


def with_response_template(derived: Family, spec: Mapping[str, Any]) -> Family:
    """The family, corrected by a checkpoint's `response_template`."""
    layout, markers = derived.format, response_template.think_markers_of(spec)
    if markers and not (layout.think_close and markers[1] in layout.think_close):
        layout = dataclasses.replace(layout, think_open=markers[0], think_close=markers[1])
        layout = dataclasses.replace(layout, may_open=True, think_gap=LONGEST_GAP)
    syntax = response_template.syntax_of(spec, derived.syntax)
    if syntax is not derived.syntax:
        layout = dataclasses.replace(layout, after_calls=())
    return dataclasses.replace(derived, syntax=syntax, format=layout)


def _asks_for_default(prompt: str) -> bool:
    """Whether a prompt describes the syntax of calls that `ToolSyntax()` has."""
    return all(text in prompt for text in ("<tool_call>", '"name"', '"arguments"'))


def _with_results(family: Family, dummies: DummyChats) -> Family:
    """The family, with what its template shows of calls and their results."""
    if not family.shows_calls:
        # It would at best show a role that its model has never seen.
        return dataclasses.replace(family, shows_results=False)
    first: dict[str, Any] = {"role": "tool", "content": RESULT, "name": FIRST}
    first["tool_call_id"] = dummies.ids()[0]
    second = {"role": "tool", "content": _OTHER, "name": SECOND, "tool_call_id": dummies.ids()[1]}

    def shows(text: str, *after: dict, calls: int = 1) -> bool:
        arguments = [{KEYS[0]: ANSWER}, {KEYS[0]: _INSTRUCTION}][:calls]
        # Some templates take a call only with reasoning.
        turns = (dummies.message("", thought, *arguments) for thought in ("", ANSWER))
        return any(dummies.shows([USER, turn, *after], text) for turn in turns)

    def shows_text(thought: str) -> bool:
        turn = dummies.message(_OTHER, thought, {KEYS[0]: ANSWER})
        prompt = dummies.whole([USER, turn, *[first] * shows_results], True) or ""
        # After the result it would read as the answer to that.
        return _OTHER in prompt.partition(RESULT)[0]

    shows_results, least_thought = shows(RESULT, first), ANSWER if family.needs_reasoning else ""
    answer, question = dummies.message(ANSWER, ANSWER), {"role": "user", "content": _OTHER}
    return dataclasses.replace(
        family,
        shows_results=shows_results,
        shows_parallel_calls=shows(_INSTRUCTION, *[first, second] * shows_results, calls=2),
        shows_text_beside_calls=(shows_text(least_thought), shows_text(ANSWER)),
        shows_lone_results=shows(_OTHER, first, second)
        and all(dummies.shows([USER, *turn, first], RESULT) for turn in ([], [answer])),
        shows_mapping_results=shows(RESULT, first | {"content": {KEYS[0]: RESULT}}),
        shows_list_results=shows(RESULT, first | {"content": [{KEYS[0]: RESULT}]}),
        shows_user_after_results=not shows_results or shows(_OTHER, first, question),
    )


def _with_roles(family: Family, dummies: DummyChats, source: str | None) -> Family:
    """The family, with the places in which its template shows each role."""
    answer = dummies.message(ANSWER, ANSWER)

    def shows_first(role: str) -> bool:
        return dummies.shows([{"role": role, "content": _INSTRUCTION}, USER], _INSTRUCTION)

    def shows_later(role: str) -> bool:
        system, later = {"role": "system", "content": _OTHER}, {"role": role, "content": RESULT}
        # In some templates the later one takes the first one's place.
        texts = [RESULT, _OTHER] if shows_first("system") else [RESULT]
        return dummies.shows([system, USER, answer, later, USER], *texts)

    def alternates(role: str, before: list[dict], after: list[dict]) -> bool:
        one, two = ({"role": role, "content": text} for text in (_INSTRUCTION, _OTHER))
        shows_both = dummies.shows([*before, one, two, *after], _INSTRUCTION, _OTHER)
        return not shows_both and dummies.shows([*before, one, *after], _INSTRUCTION)

    knows_developer = (source is None or "developer" in source) and shows_first("developer")
    places = [("user", [], []), ("assistant", [USER], [USER])]
    return dataclasses.replace(
        family,
        shows_system=shows_first("system"),
        shows_later_system=shows_later("system"),
        shows_developer=knows_developer and shows_later("developer"),
        alternating_roles=tuple(place[0] for place in places if alternates(*place)),
    )
