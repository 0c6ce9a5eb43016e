"""Vocabularies in a tiktoken rank file, such as Llama 3's."""

from collections.abc import Callable

import tokenrail


@tokenrail.hookimpl
def register_tokenizers(register: Callable[[str, str], None]) -> None:
    register("tiktoken", "tokenrail_tiktoken.tokenizer:TiktokenTokenizer")
