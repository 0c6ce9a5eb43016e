"""One call from a prompt to a value."""

import inspect
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

from tokenrail.api.base import ConstraintLike, Conversation, RawPrompt
from tokenrail.api.llm import LLM
from tokenrail.chat.messages import is_chat
from tokenrail.errors import RequestError
from tokenrail.tasks.generate import as_asked
from tokenrail.types.results import Output, Result, T
from tokenrail.types.sampling import SampleOptions

# The bar is switched for each call, so that it loads no model again.
_SETTINGS = set(inspect.signature(LLM).parameters) - {"progress"}
_MOST_NAMED_FIELDS = 10
_lock = threading.Lock()
_loaded: list[tuple[dict[str, Any], LLM]] = []


class Options(SampleOptions, total=False):
    """The keyword arguments of `generate`: those of sampling, of `LLM` and of `LLM.chat`."""

    base_url: str | None
    api_key: str | None
    tokenizer: Any
    custom_tokenizer: str | None
    backend: str | None
    grammar_backend: str
    dtype: Any
    max_batch_size: int | None
    max_seq_len: int | None
    speculative: Any
    trust_remote_code: bool
    model_kwargs: Mapping[str, Any] | None
    chat_template: Any
    quantization: str | None
    progress: bool | None
    tools: Any
    tool_choice: Any
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None


def answer(llm: LLM, prompt: Any, constraint: Any, raw: bool, **options: Any) -> Result[Any]:
    """The result for one prompt. A text goes through the chat template, unless `raw` is set."""
    prompt = as_asked(llm._model.abilities, prompt, raw)
    if is_chat(prompt):
        return llm.chat([prompt], constraint=[constraint], **options)[0]
    return llm.generate([prompt], constraint=[constraint], **options)[0]


def _llm_for(settings: dict[str, Any]) -> LLM:
    with _lock:
        if not _loaded or _loaded[0][0] != settings:
            _loaded.clear()
            _loaded.append((settings, LLM(**settings)))
        return _loaded[0][1]


def doubt_about(output: Output[Any]) -> str | None:
    """Say what the budget changed in an output, if anything."""
    named = [
        f"{pointer or 'the whole value'} was {report.origin}"
        for pointer, report in output.fields.items()
        if report.origin != "model"
    ]
    if not named and output.valid and output.finish_reason == "length":
        return "the value was closed early"
    return ", ".join(named[:_MOST_NAMED_FIELDS]) or None


@overload
def generate(
    model: Any,
    prompt: RawPrompt | Conversation,
    constraint: ConstraintLike[T] = None,
    *,
    raw: bool = False,
    n: Literal[1] | None = None,
    **options: Unpack[Options],
) -> T: ...


@overload
def generate(
    model: Any,
    prompt: RawPrompt | Conversation,
    constraint: ConstraintLike[T] = None,
    *,
    raw: bool = False,
    n: int,
    **options: Unpack[Options],
) -> list[T]: ...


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
