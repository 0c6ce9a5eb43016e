"""Find the images in a conversation, in the forms of OpenAI, Anthropic and transformers."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenrail.chat.messages import checked
from tokenrail.errors import RequestError
from tokenrail.types.messages import Message

MOST_IMAGES = 16
_TYPES = ("image_url", "input_image", "image")


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def has_images(conversation: object) -> bool:
    return isinstance(conversation, list | tuple) and any(map(_shows_images, conversation))


def _shows_images(message: object) -> bool:
    # A tool's result is data, whatever its keys.
    if not isinstance(message, Mapping) or message.get("role") == "tool":
        return False
    content = message.get("content")
    return isinstance(content, list | tuple) and any(map(is_image, content))


def require_few(count: int) -> None:
    if count > MOST_IMAGES:
        raise RequestError(f"A request may have {MOST_IMAGES} images or pages. Send fewer.")


def _source_of(part: Mapping[str, Any]) -> Any:
    """What a part gives as its image, such as a URL, a path or an image of Pillow's."""
    keys = ("image_url", "image", "url", "path", "source")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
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

    In `messages`, a mark that no user's text can have stands in each image's place.
    """

    def __init__(self, conversation: object) -> None:
        self.sources: list[Any] = []
        self._mark = f"[image {secrets.token_hex(16)}]"
        self.messages = [self._marked(message) for message in checked(conversation)]
        require_few(len(self.sources))

    def _marked(self, message: Message) -> Message:
        if not _shows_images(message):
            return message
        parts = message["content"]
        self.sources += [_source_of(part) for part in parts if is_image(part)]
        return {**message, "content": [self._mark if is_image(part) else part for part in parts]}

    def without_images(self) -> list[Message]:
        return [
            {**message, "content": [part for part in message["content"] if part is not self._mark]}
            if isinstance(message.get("content"), list)
            else message
            for message in self.messages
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
