"""Outputs drawn from the masks alone, with no model and no second try."""

import itertools

import numpy as np

from tests.support import allowed_tokens
from tokenrail import Tokenizer


class AwkwardTokenizer(Tokenizer):
    """Besides the bytes it has tokens that span several values, and escapes in disguise."""

    def __init__(self):
        values = ["a", "b", "ab", "1", "2", "12", "\\u0061", "61", "true", "é"]
        marks = ["", '"', '", "', '": ', '": 1, "', ", ", "]", '"]', '"}', '"}, {"', "}", '", "a"']
        pieces = {"".join(parts) for parts in itertools.product(marks[:5], values, marks)}
        longer = sorted(piece.encode() for piece in pieces | set(marks) if len(piece) > 1)
        token_bytes = [*(bytes([byte]) for byte in range(256)), *longer, None]
        super().__init__(token_bytes, [len(token_bytes) - 1], {})

    def encode(self, text, add_special_tokens=False):
        return list(text.encode())

    encode_plain = encode


AWKWARD = AwkwardTokenizer()


def uniformly(allowed, text, tokenizer, random):
    return int(random.choice(allowed))


def like_a_parrot(allowed, text, tokenizer, random):
    """As a small model does, it repeats itself wherever it may."""
    for size in (6, 3, 2, 1):
        starts = [at + size for at in range(len(text) - size) if text[at:].startswith(text[-size:])]
        for start in random.permutation(starts)[:3]:
            ids = _ids(tokenizer)
            echoes = [ids.get(text[start : start + length], -1) for length in range(1, 9)]
            if len(found := np.intersect1d(allowed, echoes)) and random.random() < 0.95:
                return int(random.choice(found))
    closers = np.intersect1d(allowed, [_ids(tokenizer)[mark] for mark in (b'"', b",")])
    return int(random.choice(closers if len(closers) and random.random() < 0.5 else allowed))


def _ids(tokenizer):
    if not hasattr(tokenizer, "ids_by_bytes"):
        tokenizer.ids_by_bytes = {data: t for t, data in enumerate(tokenizer.token_bytes) if data}
    return tokenizer.ids_by_bytes


def draw(matcher, tokenizer, choose, seed, limit, probes=8):
    """The text, or None if it has not stopped after `limit` tokens and the stop token."""
    random, text = np.random.default_rng(seed), b""
    for count in range(limit + 1):
        allowed = allowed_tokens(matcher, tokenizer)
        assert len(allowed), f"the mask is empty after {text}"
        for probe in random.choice(allowed, probes):
            assert matcher.fork().accept(probe), (text, tokenizer.token_bytes[probe])
        stop = tokenizer.stop_ids[0]
        is_over = count == limit and stop in allowed
        token = stop if is_over else choose(allowed, text, tokenizer, random)
        assert matcher.accept(token)
        if token == stop:
            return text.decode()
        text += tokenizer.token_bytes[token]
    return None


def every_text(matcher, tokenizer, text=b""):
    """Follow every token of every mask."""
    allowed = allowed_tokens(matcher, tokenizer)
    assert len(allowed), f"the mask is empty after {text}"
    for token in allowed:
        assert matcher.accept(token), (text, token)
        if token in tokenizer.stop_ids:
            yield text.decode()
        else:
            yield from every_text(matcher, tokenizer, text + tokenizer.token_bytes[token])
        matcher.rollback(1)
