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

    def render_chat(self, conversation: list[Message], **options: Any) -> str:
        if options.get("chat_template"):
            return super().render_chat(conversation, **options)
        messages = self.normalised(conversation)
        thinks = bool(options.get("thinking") or options.get("enable_thinking"))
        if options["tools"]:
            messages.insert(0, {"role": "system", "content": "", "tools": options["tools"]})
        if thinks and options.get("drop_thinking", True):
            last = _last_question(messages)
            messages = [m for i, m in enumerate(messages) if i >= last or m["role"] != "developer"]
        prompt = _BEGIN + self._turns(messages, thinks)
        final_role = messages[-1]["role"]
        if options["continue_final_message"]:
            if final_role != "assistant":
                raise RequestError(
                    "continue_final_message needs the last message to be an assistant's."
                )
            return prompt.removesuffix(_END)
        # Every other turn already ends by opening the answer.
        if options["add_generation_prompt"] and final_role in ("assistant", "system"):
            return prompt + _ASSISTANT + (_THINK if thinks else _END_THINK)
        return prompt

    def _turns(self, messages: list[NormalisedMessage], thinks: bool) -> str:
        last = _last_question(messages)
        turns = []
        calls = results = 0
        for index, message in enumerate(messages):
            role, content = message["role"], str(message["content"])
            opening = _THINK if thinks and index >= last else _END_THINK
            if role == "tool":
                results += 1
                if results > calls:
                    raise RequestError(
                        f"Message {index} is a tool result with no call before it. Add the call."
                    )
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
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        thought = reasoning + _END_THINK if shows_reasoning else ""
        return thought + content + (self.tool_syntax.render(calls) if calls else "") + _END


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
