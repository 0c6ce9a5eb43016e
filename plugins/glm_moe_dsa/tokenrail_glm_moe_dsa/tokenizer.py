"""GLM's markers, and OpenAI-style messages in the form that its templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from tokenrail import PretrainedTokenizer, RequestError, TaggedArguments, ToolSyntax
from tokenrail.types.messages import Message

# GLM has no end-of-turn token. It stops by writing the next role's marker.
_STOP_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


class GlmTokenizer(PretrainedTokenizer):
    think_markers = ("<think>", "</think>")
    tool_syntax = ToolSyntax(
        trigger="<tool_call>",
        before_name="<tool_call>",
        after_name="",
        after_call="</tool_call>",
        separator="",
        arguments=TaggedArguments(
            before_key="<arg_key>",
            before_string="</arg_key><arg_value>",
            before_json="</arg_key><arg_value>",
            after_value="</arg_value>",
        ),
    )

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        named = [self.added_tokens[name] for name in _STOP_TOKENS if name in self.added_tokens]
        self.stop_ids = list(dict.fromkeys([*self.stop_ids, *named]))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def render_chat(self, conversation: list[Message], **options: Any) -> str:
        messages = self.paired(
            conversation, is_whole=options["add_generation_prompt"], keeps_lone=True
        )
        for message in messages:
            # The template would drop any other role in silence.
            if message["role"] not in _ROLES:
                raise RequestError(
                    f"GLM has no role {message['role']!r}. Use one of: {', '.join(_ROLES)}."
                )
            message["role"] = _ROLES[message["role"]]
            # Of a mapping it would show only the keys.
            if isinstance(message["content"], Mapping):
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
        return super().render_chat([*messages], **options)
