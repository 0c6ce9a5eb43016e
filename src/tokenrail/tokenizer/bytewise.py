"""A tokenizer with one token for each byte, for compiling a constraint without a model."""

from tokenrail.tokenizer.base import Tokenizer


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__([*(bytes([byte]) for byte in range(256)), None], [256], {})

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(text.encode())

    encode_plain = encode
