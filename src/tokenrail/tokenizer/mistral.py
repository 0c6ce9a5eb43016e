"""Mistral's own tokenizer files, which transformers reads with the mistral-common package."""

import re
from typing import Any

from tokenrail.chat.placeholders import map_strings, reveal
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.messages import Message

_FIELDS = ("role", "content", "tool_calls", "tool_call_id")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def is_mistral_backend(given: Any) -> bool:
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(given).__mro__)


class MistralTokenizer(Tokenizer):
    """A tokenizer with no chat template, whose prompts the mistral-common package writes."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._vocabulary = backend, backend.tokenizer.instruct_tokenizer.tokenizer
        control = {
            self._vocabulary.id_to_piece(token): token
            for token in sorted(self._vocabulary.special_ids)
        }
        self._control = re.compile(f"({'|'.join(map(re.escape, control))})")
        token_bytes = [
            None if token in self._vocabulary.special_ids else self._bytes_of(token)
            for token in range(self._vocabulary.n_words)
        ]
        if "[THINK]" in control:
            self.think_markers = ("[THINK]", "[/THINK]")
        super().__init__(token_bytes, [self._vocabulary.eos_id], control)

    def _bytes_of(self, token: int) -> bytes:
        if hasattr(self._vocabulary, "id_to_byte_piece"):
            return self._vocabulary.id_to_byte_piece(token)
        byte = _FALLBACK_BYTE.fullmatch(piece := self._vocabulary.id_to_piece(token))
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = [self._vocabulary.bos_id] if add_special_tokens else []
        for at, part in enumerate(self._control.split(text)):
            ids += [self.added_tokens[part]] if at % 2 else self.encode_plain(part)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, bos=False, eos=False) if text else []

    def render_chat(self, conversation: list[Message], **options: Any) -> str:
        if options.get("chat_template"):
            names = {"bos_token": self._backend.bos_token, "eos_token": self._backend.eos_token}
            return self._render_template(conversation, **names | options)
        return self.decode(self._prompt(conversation, options))

    def _encode_chat(self, conversation: list[Message], options: dict[str, Any]) -> list[int]:
        if options.get("chat_template"):
            return super()._encode_chat(conversation, options)
        # The package's own ids keep all text as text, so nothing needs to be hidden from it.
        with self._template_errors():
            return self._prompt(map_strings(reveal, conversation), options)

    def _prompt(self, conversation: list[Message], options: dict[str, Any]) -> list[int]:
        messages = [
            {k: each[k] for k in _FIELDS if each.get(k) is not None} for each in conversation
        ]
        last, stop = messages[-1], [self._vocabulary.eos_id]
        # The package takes no conversation that ends with a whole reply.
        is_over = last["role"] == "assistant" and not options.get("continue_final_message")
        calls = last.get("tool_calls", []) if is_over else []
        results = [{"role": "tool", "content": "", "tool_call_id": call["id"]} for call in calls]
        effort = options.get("reasoning_effort")
        ids = self._backend.apply_chat_template(
            messages + results,
            options.get("tools") or None,
            continue_final_message=last["role"] == "assistant" and not calls,
            return_dict=False,
            **{"reasoning_effort": effort} if effort else {},
        )
        if calls:
            return ids[: len(ids) - ids[::-1].index(stop[0])]
        return ids + stop if is_over else ids
