"""DeepSeek-V3.2's prompt format. The checkpoint has no Jinja template."""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from tokenrail import PretrainedTokenizer, RequestError, TaggedArguments, ToolCall, ToolSyntax

Message = Mapping[str, Any]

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
        conversation = [*self.normalised(conversation)]
        thinks = bool(options.get("thinking") or options.get("enable_thinking"))
        if options["tools"]:
            conversation = [{"role": "system", "tools": options["tools"]}, *conversation]
        if thinks and options.get("drop_thinking", True):
            last = _last_question(conversation)
            conversation = [
                m for i, m in enumerate(conversation) if i >= last or m["role"] != "developer"
            ]
        prompt = _BEGIN + self._turns(conversation, thinks)
        final_role = conversation[-1]["role"]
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

    def _turns(self, conversation: list[Message], thinks: bool) -> str:
        last = _last_question(conversation)
        turns = []
        calls = results = 0
        for index, message in enumerate(conversation):
            role, content = message["role"], message.get("content", "")
            opening = _THINK if thinks and index >= last else _END_THINK
            if role == "tool":
                results += 1
                if results > calls:
                    raise RequestError(
                        f"Message {index} is a tool result with no call before it. Add the call."
                    )
                turns.append(
                    "\n\n<function_results>" * (results == 1) + f"\n<result>{content}</result>"
                )
                turns.append(f"\n</function_results>\n\n{opening}" * (results == calls))
                continue
            calls, results = len(message.get("tool_calls") or ()), 0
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
                    "assistant, "
                    "tool, and developer with some content."
                )
        return "".join(turns)

    def _answer(self, message: Message, content: str, shows_reasoning: bool) -> str:
        calls = list(map(ToolCall.from_openai, message.get("tool_calls") or ()))
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        thought = reasoning + _END_THINK if shows_reasoning else ""
        return thought + content + (self.tool_syntax.render(calls) if calls else "") + _END


def _last_question(conversation: list[Message]) -> int:
    return max((i for i, m in enumerate(conversation) if m["role"] in _ASKING_ROLES), default=-1)


def _extras(message: Message) -> str:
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
