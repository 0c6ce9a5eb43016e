"""DeepSeek-V3.2, whose `model_type` is `deepseek_v32`."""

from collections.abc import Callable

import tokenrail


@tokenrail.hookimpl
def register_tokenizers(register: Callable[[str, str], None]) -> None:
    register("deepseek_v32", "tokenrail_deepseek_v32.tokenizer:DeepSeekTokenizer")
