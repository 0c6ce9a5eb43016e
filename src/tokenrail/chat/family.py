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
_INSTRUCTION = "Qxinstruction"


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
        return Family(None, ReplyFormat(*think_markers) if think_markers else ReplyFormat())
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
    return Family(
        syntax or (None if has_own_calls else ToolSyntax()),
        layout,
        dummies.id_form,
        dummies.arguments_as_text,
        shows_tools,
        shows_calls,
        _shows_results(dummies, shows_calls),
        *_shown_roles(dummies, source),
    )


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


def _shows_results(dummies: DummyChats, shows_calls: bool) -> bool:
    """Whether the template shows tools' results.

    One that knows no calls would at best show a role that its model has never seen.
    """
    result = {"role": "tool", "content": RESULT, "tool_call_id": dummies.ids()[0], "name": FIRST}
    calls = [dummies.message("", thought, {KEYS[0]: ANSWER}) for thought in ("", ANSWER)]
    texts = (dummies.whole([USER, call, result], True) or "" for call in calls)
    return shows_calls and any(RESULT in text for text in texts)


def _shown_roles(dummies: DummyChats, source: str | None) -> tuple[bool, bool, bool]:
    """Whether the template shows a first system message, a later one, and a developer's."""

    def shows(role: str, *before: dict) -> bool:
        messages = [*before, {"role": role, "content": _INSTRUCTION}, USER]
        return _INSTRUCTION in (dummies.whole(messages, True) or "")

    earlier = [{"role": "system", "content": "Be brief."}, USER, dummies.message(ANSWER, ANSWER)]
    knows_developer = (source is None or "developer" in source) and shows("developer")
    return (
        shows("system"),
        shows("system", *earlier),
        knows_developer and shows("developer", *earlier),
    )
