"""GLM-5, whose `model_type` is `glm_moe_dsa`."""

from collections.abc import Callable

import tokenrail


@tokenrail.hookimpl
def register_tokenizers(register: Callable[[str, str], None]) -> None:
    register("glm_moe_dsa", "tokenrail_glm_moe_dsa.tokenizer:GlmTokenizer")
