"""Render made-up conversations with a chat template, to see what it writes around them."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tokenrail.chat.call_ids import ID_FORMS, call_id
from tokenrail.chat.messages import REASONING_FIELDS
from tokenrail.chat.pieces import common_start, is_marker, pieces

Render = Callable[..., str]
# No template holds these words.
QUESTION, ANSWER, THOUGHT, RESULT = "Qxquestion", "Qxanswer", "Qxthought", "Qxresult"
FIRST, SECOND = "qxfirst", "qxsecond"
KEYS = ("qxz", "qxa", "qxm")
_MOST_OPENING_MARKERS = 3
USER = {"role": "user", "content": QUESTION}


def _tool(name: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": "A value."} for key in KEYS}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [_tool(FIRST), _tool(SECOND)]


def _markers(text: str) -> list[str]:
    return list(filter(is_marker, pieces(text)))


class DummyChats:
    """Renders made-up conversations. Each method gives None where the template refuses."""

    def __init__(self, render: Render, stops: Iterable[str]) -> None:
        self._render, self._stops = render, list(filter(None, stops))
        # How the template takes calls. `family.py` tries each way.
        self.id_form, self.arguments_as_text = ID_FORMS[0], False
        self.tools: list | None = TOOLS
        if self.whole([USER], True) is None:
            self.tools = None
        self.prompt = self._after_question([], True) or ""
        # What only some replies begin with, such as an open marker of reasoning, is no part of it.
        others = [
            self._after_question([], True, enable_thinking=False, thinking=False),
            self._after_question([], True, enable_thinking=True, thinking=True),
            self._after_question([self.message(ANSWER), {"role": "user", "content": "And?"}], True),
            self._after_question([self.message(ANSWER, THOUGHT)], False),
        ]
        # An option may also change the user's turn, and then says nothing of the assistant's.
        starts = [common_start(self.prompt, other) for other in others if other]
        self._header = min(filter(None, starts), key=len, default="")

    def whole(self, messages: list[Any], asks: bool, **options: Any) -> str | None:
        """The whole prompt. `asks` says whether it ends by opening the assistant's turn."""
        options = {"tools": self.tools, "continue_final_message": False, **options}
        try:
            return self._render(messages, add_generation_prompt=asks, **options)
        except Exception:
            return None

    def shows(self, messages: list[Any], *texts: str) -> bool:
        """Whether the template takes the messages, and its prompt has all the texts."""
        prompt = self.whole(messages, True) or ""
        return all(text in prompt for text in texts)

    def _after_question(self, messages: list[Any], asks: bool, **options: Any) -> str | None:
        text = self.whole([USER, *messages], asks, **options)
        return text.rpartition(QUESTION)[2] if text and QUESTION in text else None

    def ids(self) -> list[str]:
        """The ids of two calls, in the form that the template takes."""
        names = enumerate((FIRST, SECOND))
        return [call_id(self.id_form, name, at, "abcdef"[at : at + 3] * 8) for at, name in names]

    def message(self, content: str, thought: str = "", *arguments: dict) -> dict[str, Any]:
        """An assistant's message, with one call for each of `arguments`."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        message |= dict.fromkeys(REASONING_FIELDS, thought) if thought else {}
        for identifier, name, values in zip(self.ids(), (FIRST, SECOND), arguments, strict=False):
            given = json.dumps(values) if self.arguments_as_text else values
            call = {
                "id": identifier,
                "type": "function",
                "function": {"name": name, "arguments": given},
            }
            message.setdefault("tool_calls", []).append(call)
        return message

    def reply(self, content: str, thought: str = "", *arguments: dict) -> str | None:
        """What stands in the assistant's turn, up to its stop token if that is known."""
        message = self.message(content, thought, *arguments)
        text = self._after_question([message], False)
        if thought and THOUGHT not in (text or ""):
            # Some templates show reasoning only while it is switched on.
            options = {"enable_thinking": True, "thinking": True}
            text = self._after_question([message], False, **options) or text
        if text is None:
            return None
        text = text[len(common_start(text, self._header)) :]
        if len(_markers(self.opening())) > _MOST_OPENING_MARKERS:
            # That is a turn which only a prompt has. The reply's turn begins as the prompt ends.
            text = text.removeprefix(_markers(self.prompt)[-1])
            return text.partition(
                "".join(_markers(self._header)[-1:]) + _markers(self.opening())[0]
            )[0]
        # Some go on with another turn, whether it is asked for or not.
        end, *start = _markers(self.prompt)[:2] or [""]
        before, found, extra = text.rpartition("".join([end, *start]) or QUESTION)
        has_extra_turn = start and found and _markers(extra) and "qx" not in extra.lower()
        return before + end if has_extra_turn else text

    def opening(self) -> str:
        """The start of the reply that the prompt already holds."""
        return self.prompt[len(self._header) :]

    def before_stop(self, ending: str) -> str | None:
        """The text before the first stop token, or None if it has none."""
        stop = re.search("|".join(map(re.escape, self._stops)) or "(?!)", ending)
        return ending[: stop.start()] if stop else None
