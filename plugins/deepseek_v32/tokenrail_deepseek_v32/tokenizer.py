"""DeepSeek-V3.2's prompt format. The checkpoint has no Jinja template."""

import json
from importlib import resources
from typing import Any

from tokenrail import PretrainedTokenizer, RequestError, TaggedArguments, ToolCall, ToolSyntax
from tokenrail.types.messages import Message, NormalisedMessage

_STRINGS = json.loads(resources.files(__package__).joinpath("prompt_strings.json").read_bytes())
_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_THINK, _END_THINK = "<think>", "</think>"
_ASKING_ROLES = ("user", "developer")


class DeepSeekTokenizer(PretrainedTokenizer):
    think_markers = (_THINK, _END_THINK)
    tool_syntax = ToolSyntax(
        trigger="<｜DSML｜function_calls",
        lead="\n\n",
        before_calls="<｜DSML｜function_calls>\n",
        before_name='<｜DSML｜invoke name="',
        after_name='">\n',
        after_call="\n</｜DSML｜invoke>",
        after_calls="\n</｜DSML｜function_calls>",
        arguments=TaggedArguments(
            before_key='<｜DSML｜parameter name="',
            before_string='" string="true">',
            before_json='" string="false">',
            after_value="</｜DSML｜parameter>",
            separator="\n",
        ),
    )

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        """Without `add_generation_prompt`, a last question opens its answer, as DeepSeek has it."""
        options.setdefault("add_generation_prompt", None)
        return super().apply_chat_template(*arguments, **options)

    def render_chat(self, conversation: list[Message], **options: Any) -> str:
        if options.get("chat_template"):
            return super().render_chat(conversation, **options)
        asks = options["add_generation_prompt"]
        messages = self.paired(conversation, is_whole=bool(asks))
        thinks = bool(options.get("thinking") or options.get("enable_thinking"))
        if options["tools"]:
            messages.insert(0, {"role": "system", "content": "", "tools": options["tools"]})
        if thinks and options.get("drop_thinking"):
            last = _last_question(messages)
            messages = [m for i, m in enumerate(messages) if i >= last or m["role"] != "developer"]
        _give_notes_a_turn(messages)
        prompt, final = _BEGIN + self._turns(messages, thinks), messages[-1]
        if options["continue_final_message"]:
            if final["role"] != "assistant":
                raise RequestError(
                    "continue_final_message needs the last message to be an assistant's."
                )
            is_reasoning = thinks and _reasoning(final) and not final["content"]
            return prompt.removesuffix(_END).removesuffix(_END_THINK if is_reasoning else "")
        opening = _ASSISTANT + (_THINK if thinks else _END_THINK)
        # Every other turn already ends by opening the answer.
        if asks and final["role"] in ("assistant", "system"):
            return prompt + opening
        return prompt if asks or asks is None else prompt.removesuffix(opening)

    def _turns(self, messages: list[NormalisedMessage], thinks: bool) -> str:
        last = _last_question(messages)
        turns = []
        calls = results = 0
        for index, message in enumerate(messages):
            role, content = message["role"], str(message["content"])
            opening = _THINK if thinks and index >= last else _END_THINK
            if role == "tool":
                results += 1
                if results == 1:
                    turns.append("\n\n<function_results>")
                turns.append(f"\n<result>{content}</result>")
                if results == calls:
                    turns.append(f"\n</function_results>\n\n{opening}")
                continue
            calls, results = len(message.get("tool_calls", ())), 0
            if role == "system":
                turns.append(content + _extras(message))
            elif role == "assistant":
                turns.append(self._answer(message, content, thinks and index > last))
            elif role == "user":
                turns.append(_USER + content + _ASSISTANT + opening)
            elif role == "developer" and content:
                question = _extras(message) + _STRINGS["developer_before_content"] + content
                turns.append(_USER + question + _ASSISTANT + opening)
            else:
                raise RequestError(
                    f"Message {index} has the role {role!r}. DeepSeek takes system, user, "
                    "assistant, tool, and developer with some content."
                )
        return "".join(turns)

    def _answer(self, message: NormalisedMessage, content: str, shows_reasoning: bool) -> str:
        calls = list(map(ToolCall.from_openai, message.get("tool_calls") or ()))
        thought = _reasoning(message) + _END_THINK if shows_reasoning else ""
        return thought + content + (self.tool_syntax.render(calls) if calls else "") + _END


def _reasoning(message: NormalisedMessage) -> str:
    return message.get("reasoning_content") or message.get("reasoning") or ""


def _give_notes_a_turn(messages: list[NormalisedMessage]) -> None:
    """Make the system's messages after results the developer's.

    A system message has no marker, so there it would read as the assistant's own words.
    """
    follows_results = False
    for message in messages:
        if message["role"] in ("tool", "assistant"):
            follows_results = message["role"] == "tool"
        elif follows_results and message["role"] == "system" and message["content"]:
            message["role"] = "developer"


def _last_question(messages: list[NormalisedMessage]) -> int:
    """The index of the last message that asks for an answer, or -1."""
    return max((i for i, m in enumerate(messages) if m["role"] in _ASKING_ROLES), default=-1)


def _extras(message: NormalisedMessage) -> str:
    """The text for a message's tools and its response format."""
    text = ""
    if tools := message.get("tools"):
        schemas = "\n".join(
            json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools
        )
        text += (
            "\n\n" + _STRINGS["tools_before_schemas"] + schemas + _STRINGS["tools_after_schemas"]
        )
    if response_format := message.get("response_format"):
        schema = json.dumps(response_format, ensure_ascii=False)
        text += "\n\n" + _STRINGS["response_format_before_schema"] + schema
    return text
