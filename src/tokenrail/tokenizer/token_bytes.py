"""The bytes that each token of a transformers vocabulary adds to a text."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE writes each invisible byte as a character from U+0100 on.
_TO_LATIN_1 = dict(enumerate((b for b in range(256) if b not in _VISIBLE), start=0x100))


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _stages(component: Any) -> Iterator[dict[str, Any]]:
    state = component if isinstance(component, dict) else json.loads(component.__getstate__())
    yield state
    for inner in state.get("decoders") or state.get("pretokenizers") or ():
        yield from _stages(inner)


def _converter(tokenizer: Any) -> Callable[[str], bytes]:
    """The function from a piece of this vocabulary to its bytes, as its decoder defines it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stages: list[dict[str, Any]]
    if backend is None:
        is_byte_level = hasattr(tokenizer, "byte_decoder") or "Ġthe" in tokenizer.get_vocab()
        stages = (
            [{"type": "ByteLevel"}]
            if is_byte_level
            else [{"type": "ByteFallback"}, {"type": "Metaspace"}]
        )
    else:
        component = backend.decoder or backend.pre_tokenizer
        stages = list(_stages(component)) if component else []
    kinds = {stage["type"]: stage for stage in stages}
    if "ByteLevel" in kinds:
        return _from_byte_level
    swaps = [
        (s["pattern"].get("String", ""), s["content"]) for s in stages if s["type"] == "Replace"
    ]
    swaps += [(kinds["Metaspace"].get("replacement", "▁"), " ")] if "Metaspace" in kinds else []
    swaps += [(kinds["BPEDecoder"]["suffix"], " ")] if "BPEDecoder" in kinds else []
    continuing = kinds.get("WordPiece", {}).get("prefix")
    has_fallback = "ByteFallback" in kinds

    def convert(piece: str) -> bytes:
        if has_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in swaps:
            piece = piece.replace(old, new) if old else piece
        if continuing:
            piece = piece.removeprefix(continuing) if piece.startswith(continuing) else " " + piece
        return piece.encode()

    return convert


def read_token_bytes(tokenizer: Any) -> list[bytes | None]:
    """Each token's bytes by its id, with None for a control token."""
    vocabulary = tokenizer.get_vocab()
    convert = _converter(tokenizer)
    token_bytes: list[bytes | None] = [None] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        token_bytes[token] = convert(piece) or None
    for token, added in tokenizer.added_tokens_decoder.items():
        is_text = convert is _from_byte_level or "▁" not in added.content
        token_bytes[token] = (
            None if added.special else added.content.encode() if is_text else token_bytes[token]
        )
    for token in tokenizer.all_special_ids:
        if token is not None:
            token_bytes[token] = None
    return token_bytes
