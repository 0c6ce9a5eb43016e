"""A tokenizer for a rank file. Its split and its special tokens are Llama 3's."""

import base64
from pathlib import Path
from typing import Self

import tiktoken

from tokenrail import Tokenizer, TokenizerError

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL_COUNT = 256
# By their place after the ranks.
_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id"}
_NAMED |= {8: "eom_id", 9: "eot_id", 10: "python_tag"}
_STOPS = (1, 8, 9)


class TiktokenTokenizer(Tokenizer):
    chat_template = (
        "<|begin_of_text|>{% for message in messages %}"
        "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
        "{{ message.content | trim }}<|eot_id|>"
        "{% endfor %}{% if add_generation_prompt %}"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    )

    def __init__(self, ranks: dict[bytes, int]) -> None:
        self._first_special = max(ranks.values()) + 1
        special = {
            f"<|{_NAMED.get(place, f'reserved_{place}')}|>": self._first_special + place
            for place in range(_SPECIAL_COUNT)
        }
        self._encoding = tiktoken.Encoding(
            "ranks", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens=special
        )
        self._special_names = set(special)
        token_bytes: list[bytes | None] = [None] * (self._first_special + _SPECIAL_COUNT)
        for spelled, rank in ranks.items():
            token_bytes[rank] = spelled
        super().__init__(token_bytes, [self._first_special + place for place in _STOPS], special)

    @classmethod
    def from_pretrained(cls, path: str) -> Self:
        """Load a rank file, or a folder's `tokenizer.model` or `*.tiktoken`."""
        given = Path(path)
        candidates = [given, given / "tokenizer.model", given / "original" / "tokenizer.model"]
        file = next(filter(Path.is_file, [*candidates, *sorted(given.glob("*.tiktoken"))]), None)
        if file is None:
            raise TokenizerError(f"{path} has no tokenizer.model or *.tiktoken. Give a rank file.")
        try:
            lines = [
                line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()
            ]
            ranks = {base64.b64decode(spelled, validate=True): int(rank) for spelled, rank in lines}
            if len(set(ranks.values())) < len(lines) or any(
                bytes([b]) not in ranks for b in range(256)
            ):
                raise ValueError("it repeats a token or lacks a single byte")
        except ValueError as error:
            raise TokenizerError(f"{file} is not a tiktoken rank file: {error}.") from None
        return cls(ranks)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if "<|" in text:
            ids = self._encoding.encode(
                text, allowed_special=self._special_names, disallowed_special=()
            )
        else:
            ids = self._encoding.encode_ordinary(text)
        return [self._first_special, *ids] if add_special_tokens else ids

    def encode_plain(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(text)
