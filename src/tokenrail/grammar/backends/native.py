"""The `native` back end: tokenrail's own parser computes the masks too."""

from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.tokenizer.base import Tokenizer


class NativeBackend:
    """Leaves the masks to tokenrail's own parser."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        pass

    def compile(self, grammar: ExportedGrammar) -> None:
        return None
