"""Have the model write out the text of an image or a scan, so that `extract` can quote from it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from tokenrail.chat.images import require_few
from tokenrail.documents.pictures import pictures_of
from tokenrail.errors import RequestError, TokenrailError
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Task, each
from tokenrail.types.document import Document
from tokenrail.types.query import Query
from tokenrail.types.results import Output
from tokenrail.types.sampling import SamplingParams

logger = logging.getLogger("tokenrail")

_ASKED = "Extract all text from this image."
# Left to itself, a small model describes a page in place of copying it, or repeats one line.
_FENCE, _REPETITION_PENALTY = "```", 1.1
_PAGE_TOKENS = 1024
_PageReader = Callable[[Any], Task[Output[Any]]]


def transcribed(
    abilities: Abilities, document: Document, template_options: Mapping[str, Any] | None
) -> Task[Document]:
    """The document with the text of its pictures, if it has any."""
    if document.pictured is None:
        return document
    read = _of_scans if document.scans else _of_image
    outputs = yield from read(document, functools.partial(_of_page, abilities, template_options))
    pages = document.pages() if document.scans else [""] * len(outputs)
    faults = []
    for number, output in outputs.items():
        if output.error:
            faults.append(f"Page {number} could not be read: {output.error.rstrip('.')}.")
            continue
        pages[number - 1] = output.text.strip()
        if output.finish_reason == "length":
            faults.append(f"The transcript of page {number} is cut off.")
    if not any(pages):
        raise RequestError(faults[0] if faults else "The model found no text in the picture.")
    if faults:
        logger.warning("%.200s: %s", document.pictured, " ".join(faults))
    warning = " ".join(filter(None, [document.warning, *faults])) or None
    found = Document.of_pages(pages, warning=warning, scans=document.scans)
    return found if document.scans or pages[1:] else dataclasses.replace(found, page_starts=())


def _of_image(document: Document, of_page: _PageReader) -> Task[dict[int, Output[Any]]]:
    outputs = {}
    for number, page in enumerate(pictures_of(document.pictured), 1):
        require_few(number)
        outputs[number] = yield from of_page(page)
    return outputs


def _of_scans(document: Document, of_page: _PageReader) -> Task[dict[int, Output[Any]]]:
    """Only the few pages that are under way are ever in memory. Each fails alone."""

    def of_scan(number: int) -> Task[Output[Any]]:
        try:
            return (yield from of_page(next(pictures_of(document.pictured, [number]))))
        except TokenrailError as error:
            return Output("", [], "error", error=str(error))

    outcomes = yield from each(map(of_scan, document.scans))
    return {
        number: outcome.unwrap() for number, outcome in zip(document.scans, outcomes, strict=True)
    }


def _of_page(abilities: Abilities, options: Any, image: Any) -> Task[Output[Any]]:
    chat: list[Any] = [{"role": "user", "content": [{"type": "image", "image": image}, _ASKED]}]
    sampling: dict[str, Any] = {"temperature": 0, "max_tokens": _PAGE_TOKENS}
    # Not every server can continue a message.
    if abilities.sees:
        chat.append({"role": "assistant", "content": f"{_FENCE}text\n"})
        options = {**(options or {}), "continue_final_message": True}
        sampling |= {"stop": _FENCE, "repetition_penalty": _REPETITION_PENALTY}
    params = SamplingParams(**sampling)
    (result,) = yield [Query(chat, is_chat=True, sampling=params, chat_template_kwargs=options)]
    return result.outputs[0]
