"""The parts of a message's content that Responses and Messages have in common."""

import base64
import binascii
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import pydantic

Data = dict[str, Any]
# A text, or an image as the library takes it.
Shown = str | Data
_PACKED = "tokenrail:"


class Part(pydantic.BaseModel):
    """An object inside a body. What it has besides its fields, such as an id, is bookkeeping."""

    model_config = pydantic.ConfigDict(extra="ignore")


class TextPart(Part):
    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"] = "text"
    text: str

    def shown(self) -> list[Shown]:
        return [self.text]


class ImagePart(Part):
    model_config = pydantic.ConfigDict(extra="allow")

    type: Literal["image", "input_image", "image_url"]

    def shown(self) -> list[Shown]:
        return [self.model_dump()]


def with_type(usual: Callable[[Data], str]) -> pydantic.BeforeValidator:
    """A validator that gives an object with no `type` the one that `usual` finds for it."""

    def typed(given: Any) -> Any:
        lacks_type = isinstance(given, dict) and not given.get("type")
        return given | {"type": usual(given)} if lacks_type else given

    return pydantic.BeforeValidator(typed)


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given or []


# For a list of parts, where a client may also send one string or null.
MAY_BE_TEXT = pydantic.BeforeValidator(_as_parts)
TEXT_BY_DEFAULT = with_type(lambda _: "text")


def content_of(parts: Iterable[Any]) -> str | list[Any]:
    """A message's content: the text of its parts, or else a list, if some of them are images."""
    shown = (each for part in parts for each in part.shown())
    content: list[Any] = []
    for is_text, group in itertools.groupby(shown, lambda each: isinstance(each, str)):
        run = list(group)
        content += [{"type": "text", "text": "\n\n".join(run)}] if is_text else run
    has_images = any(part["type"] != "text" for part in content)
    return content if has_images else "".join(part["text"] for part in content)


def packed(reasoning: str) -> str:
    """Reasoning in the opaque field that a client sends back. It is encoded, and no secret."""
    return _PACKED + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unpacked(opaque: str | None) -> str:
    """What `packed` was given. Another provider's reasoning cannot be read, and gives no text."""
    if not (opaque and opaque.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED)).decode()
    except (binascii.Error, ValueError):
        return ""
