"""What a constraint that names tokens needs to know of a tokenizer."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tokenrail.pacing import cached_property


class TokenNames:
    """A vocabulary's tokens by name. Each tokenizer has one, which is equal only to itself."""

    def __init__(
        self,
        token_bytes: Sequence[bytes | None],
        added: Mapping[str, int],
        stop_ids: Iterable[int],
    ) -> None:
        self.token_bytes, self.added, self.stop_ids = token_bytes, added, frozenset(stop_ids)
        # No text can stand for these, so a constraint gets them only by name.
        self.control = {
            name: token
            for name, token in added.items()
            if name and (token in self.stop_ids or not token_bytes[token])
        }

    @cached_property
    def spellings(self) -> list[bytes]:
        """Each token's bytes, or a control token's name."""
        names = {token: name.encode() for name, token in self.control.items()}
        return [data or names.get(token, b"") for token, data in enumerate(self.token_bytes)]

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """A pattern that captures a control token's name. There must be at least one such token."""
        longest_first = sorted(self.control, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.spellings) if data}

    def id_of(self, name: str) -> int | None:
        return self.added[name] if name in self.added else self._ids.get(name.encode())
