"""Give a request the call bias that its conversation asks for."""

import dataclasses
from typing import Any

from tokenrail.chat.messages import normalised
from tokenrail.engine.call_bias import CallBias
from tokenrail.engine.request import Request
from tokenrail.models.tools import functions_of


def with_call_bias(request: Request, messages: Any, tools: Any) -> Request:
    """The request with its calls drawn towards the user's last words and the results since.

    Without jump-forward, the caller wants the model's own samples under the masks alone.
    """
    if not (request.reply.tools and request.compiled and request.cursor_options.jumper):
        return request
    asked = max((at for at, turn in enumerate(messages) if turn["role"] == "user"), default=0)
    turns = normalised(messages[asked:])
    text = "\n".join(str(turn["content"]) for turn in turns if turn["role"] != "assistant")
    allowed = dict(request.reply.tools)
    functions = [function for function in functions_of(tools) if function["name"] in allowed]
    vocabulary, opening = request.compiled.vocabulary, request.reply.syntax.before_name
    bias = CallBias(vocabulary, opening, functions, text, is_first_turn=len(turns) == 1)
    return dataclasses.replace(request, call_bias=bias)
