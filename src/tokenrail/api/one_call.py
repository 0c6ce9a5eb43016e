"""One call from a prompt to a value."""

import inspect
import threading
import warnings
from typing import Any

from tokenrail.api.llm import LLM
from tokenrail.chat.messages import is_chat
from tokenrail.errors import RequestError
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.results import Output, Result

_SETTINGS = set(inspect.signature(LLM).parameters)
_MOST_NAMED_FIELDS = 10
_lock = threading.Lock()
_loaded: list[tuple[dict[str, Any], LLM]] = []


def as_asked(tokenizer: Tokenizer, prompt: Any, raw: bool) -> Any:
    """A text goes through the chat template, unless there is none or `raw` is set."""
    is_question = isinstance(prompt, str) and prompt and not raw and tokenizer.has_chat_template
    return [{"role": "user", "content": prompt}] if is_question else prompt


def answer(llm: LLM, prompt: Any, constraint: Any, raw: bool, **options: Any) -> Result:
    prompt = as_asked(llm.tokenizer, prompt, raw)
    run = llm.chat if is_chat(prompt) else llm.generate
    return run([prompt], constraint=[constraint], **options)[0]


def _llm_for(settings: dict[str, Any]) -> LLM:
    with _lock:
        if not _loaded or _loaded[0][0] != settings:
            _loaded.clear()
            _loaded.append((settings, LLM(**settings)))
        return _loaded[0][1]


def doubt_about(output: Output) -> str | None:
    named = [
        f"{pointer or 'the whole value'} was {report.origin}"
        for pointer, report in output.fields.items()
        if report.origin != "model"
    ]
    if not named and output.valid and output.finish_reason == "length":
        return "the value was closed early"
    return ", ".join(named[:_MOST_NAMED_FIELDS]) or None


def generate(
    model: Any, prompt: Any, constraint: Any = None, *, raw: bool = False, **options: Any
) -> Any:
    """The value that `model` gives for a text or messages; a list of them if `n` is above 1.

    `options` are sampling options and arguments of `LLM`. The model stays loaded until a call asks
    for another. An output that is not valid raises `RequestError`, and one that the budget cut
    or filled in gives a warning.
    """
    settings = {name: options.pop(name) for name in _SETTINGS.intersection(options)}
    llm = (
        model if isinstance(model, LLM) and not settings else _llm_for({"model": model, **settings})
    )
    outputs = answer(llm, prompt, constraint, raw, **options).outputs
    for output in outputs:
        if output.error:
            raise RequestError(
                f"The output is not valid: {output.error}. It was {output.text!r:.200}."
            )
    for doubt in dict.fromkeys(filter(None, map(doubt_about, outputs))):
        warnings.warn(f"max_tokens ran out, so {doubt}. Raise max_tokens.", stacklevel=2)
    return outputs[0].value if len(outputs) == 1 else [output.value for output in outputs]
