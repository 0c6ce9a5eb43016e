"""Have the model write out the text of an image, so that `extract` can quote from it."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenrail.chat.images import require_few
from tokenrail.documents import images
from tokenrail.documents.reading import is_document
from tokenrail.errors import RequestError
from tokenrail.tasks.driver import Task
from tokenrail.types.document import Document
from tokenrail.types.query import Query
from tokenrail.types.sampling import SamplingParams

logger = logging.getLogger("tokenrail")

_ASKED = "Transcribe the text."
_PAGE_TOKENS = 1024
_PAGE_BREAK = "\n\n"


def is_picture(given: object) -> bool:
    """Whether it is an image, or the path of one for which no plugin has a reader."""
    if isinstance(given, Path):
        return given.suffix.lower() in images.SUFFIXES and not is_document(given)
    return images.is_pillow_image(given)


def transcribe(source: Any, template_options: Mapping[str, Any] | None) -> Task[Document]:
    params, texts = SamplingParams(temperature=0, max_tokens=_PAGE_TOKENS), []
    for number, page in enumerate(images.pages_of(source), 1):
        require_few(number)
        chat = [{"role": "user", "content": [{"type": "image", "image": page}, _ASKED]}]
        (result,) = yield [
            Query(chat, is_chat=True, sampling=params, chat_template_kwargs=template_options)
        ]
        (output,) = result.outputs
        if output.finish_reason == "error":
            raise RequestError(f"The model could not read the image: {output.error}.")
        if output.finish_reason == "length":
            logger.warning("The transcript of page %d of %s is cut off.", number, source)
        texts.append(output.text.strip())
    starts = itertools.accumulate((len(text + _PAGE_BREAK) for text in texts[:-1]), initial=0)
    return Document(_PAGE_BREAK.join(texts), tuple(starts) if len(texts) > 1 else ())
