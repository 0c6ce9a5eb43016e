"""Find the images in a conversation, in the forms of OpenAI, Anthropic and transformers."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenrail.chat.messages import checked, is_result, result_text
from tokenrail.errors import RequestError
from tokenrail.types.messages import Message

MOST_IMAGES = 16
_TYPES = ("image_url", "input_image", "image")


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def has_images(conversation: object) -> bool:
    return isinstance(conversation, list | tuple) and any(map(_shows_images, conversation))


def _shows_images(message: object) -> bool:
    if not isinstance(message, Mapping):
        return False
    content = message.get("content")
    is_shown = _is_image_in_result if is_result(message) else is_image
    return isinstance(content, list | tuple) and any(map(is_shown, content))


def _is_image_in_result(part: Any) -> bool:
    """Whether an item of a tool's result holds an image. Its data may have a "type" too."""
    if not is_image(part):
        return False
    if part["type"] != "image":
        return "image_url" in part or "file_id" in part
    source = _given_source(part)
    if isinstance(source, Mapping):
        return source.get("type") in ("base64", "url", "file")
    if isinstance(source, str):
        # An address among other fields is a search's hit, and no image that was sent.
        return source.startswith("data:") or (source.startswith("http") and len(part) == 2)
    return not isinstance(source, int | float | list | None)


def require_few(count: int) -> None:
    if count > MOST_IMAGES:
        raise RequestError(f"A request may have {MOST_IMAGES} images or pages. Send fewer.")


def _given_source(part: Mapping[str, Any]) -> Any:
    if "data" in part and "mimeType" in part:
        # The form of the Model Context Protocol.
        return {"type": "base64", "media_type": part["mimeType"], "data": part["data"]}
    keys = ("image_url", "image", "url", "path", "source")
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _source_of(part: Mapping[str, Any]) -> Any:
    """What a part gives as its image, such as a URL, a path or an image of Pillow's."""
    source = _given_source(part)
    if isinstance(source, Mapping):
        inline = f"data:{source.get('media_type', '')};base64,{source.get('data')}"
        source = inline if source.get("type") == "base64" else source.get("url")
    if source is None:
        raise RequestError(
            f"A part of type {part['type']!r} holds no image. Give it one as a data: URL."
        )
    return source


class Illustrated:
    """A conversation whose images are set aside, so that it can be handled as text.

    In `messages`, a mark that no user's text can have stands in each image's place. Few templates
    show an image in a tool's result. So the result gets the image's number, and the user shows the
    image after the results.
    """

    def __init__(self, conversation: object) -> None:
        self.sources: list[Any] = []
        self._mark = f"[image {secrets.token_hex(16)}]"
        self.messages: list[Message] = []
        self._own: list[Message] = []
        for are_results, run in itertools.groupby(checked(conversation), is_result):
            first = len(self.sources) + 1
            own = list(map(self._numbered if are_results else self._marked, run))
            self._own += own
            self.messages += own
            if are_results and (numbers := range(first, len(self.sources) + 1)):
                shown = (f"Image {number}, from a tool's result:{self._mark}" for number in numbers)
                self.messages.append({"role": "user", "content": "\n".join(shown)})
        require_few(len(self.sources))

    def _marked(self, message: Message) -> Message:
        if not _shows_images(message):
            return message
        parts = message["content"]
        self.sources += [_source_of(part) for part in parts if is_image(part)]
        return {**message, "content": [self._mark if is_image(part) else part for part in parts]}

    def _numbered(self, result: Message) -> Message:
        if not _shows_images(result):
            return result
        lines = []
        for part in result["content"]:
            if _is_image_in_result(part):
                self.sources.append(_source_of(part))
                lines.append(f"[Image {len(self.sources)}, shown below]")
            else:
                lines.append(part if isinstance(part, str) else result_text([part]))
        return {**result, "content": "\n".join(lines)}

    def without_images(self) -> list[Message]:
        """The conversation's own messages, with only their text."""
        return [
            {**message, "content": [part for part in message["content"] if part is not self._mark]}
            if isinstance(message.get("content"), list)
            else message
            for message in self._own
        ]

    def with_parts(self, messages: list[Any], parts_for: Callable[[Any], list[Any]]) -> list[Any]:
        """Turn the text of normalised messages into parts, with `parts_for` each image's source."""
        sources = iter(self.sources)

        def parts_of(text: str) -> Iterator[Any]:
            for index, piece in enumerate(text.split(self._mark)):
                yield from parts_for(next(sources)) if index else ()
                if piece or not text:
                    yield {"type": "text", "text": piece}

        return [
            message | {"content": list(parts_of(message["content"]))}
            if isinstance(message["content"], str) and message["role"] != "tool"
            else message
            for message in messages
        ]
