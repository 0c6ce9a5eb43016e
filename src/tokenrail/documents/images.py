"""Read images as people have them, with Pillow.

A text is only ever a `data:` URL. So no request in JSON can have a file opened or a URL fetched.
"""

import base64
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenrail.errors import RequestError, TokenrailError

MOST_BYTES, MOST_PIXELS = 20_000_000, 50_000_000
_MOST_LOSSLESS_PIXELS = 1_000_000
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp")
# Pillow knows more, one of which it hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP")
_TOO_MANY_PIXELS = f"An image has over {MOST_PIXELS:,} pixels. Make it smaller."


def is_pillow_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def pages_of(source: Any) -> Iterator[Any]:
    """Yield an image upright and in RGB, or each page of a TIFF file.

    `source` is a `data:` URL, a `Path` or an image of Pillow's. Any fault raises `RequestError`.
    """
    with reporting_faults():
        if is_pillow_image(source):
            yield _upright_rgb(source)
            return
        with _opened(_bytes_of(source)) as image:
            for page in range(image.n_frames if image.format == "TIFF" else 1):
                image.seek(page)
                yield _upright_rgb(image)


def data_urls(source: Any) -> Iterator[str]:
    """Yield the image's pages in a form that any server reads as tokenrail does."""
    for page in pages_of(source):
        # A photo would be many times as large without loss.
        kind = "png" if page.width * page.height <= _MOST_LOSSLESS_PIXELS else "jpeg"
        yield data_url(page, kind)


def data_url(image: Any, kind: str) -> str:
    image.save(file := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@contextlib.contextmanager
def reporting_faults() -> Iterator[None]:
    """Turn whatever goes wrong in reading an image into a `RequestError`."""
    try:
        import PIL.Image
    except ImportError:
        raise RequestError(
            "Images need the images extra. Install it with: pip install '.[images]'"
        ) from None
    try:
        yield
    except TokenrailError:
        raise
    except PIL.Image.DecompressionBombError:
        raise RequestError(_TOO_MANY_PIXELS) from None
    except PIL.UnidentifiedImageError:
        raise RequestError(f"An image is none of {', '.join(_FORMATS)}. Save it as one.") from None
    except Exception as error:
        # No decoder lists all that a strange file can make it raise.
        raise RequestError(f"An image is damaged ({error}). Save it again.") from None


def _opened(data: bytes) -> Any:
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)


def _bytes_of(source: Any) -> bytes:
    if isinstance(source, os.PathLike):
        # To open a pipe or a device could take for ever.
        if not (path := Path(source)).is_file():
            raise RequestError(f"There is no file {path}. Check the image's path.")
        _require_few_bytes(path.stat().st_size)
        try:
            return path.read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    head, _, data = source.partition(",") if isinstance(source, str) else ("", "", "")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise RequestError(
            "An image must be a data: URL in base64, as no URL is fetched and no text is taken "
            "for a path. In Python, it may also be a pathlib.Path or an image of Pillow's."
        )
    _require_few_bytes(len(data) * 3 // 4)
    return base64.b64decode(data)


def _require_few_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise RequestError(f"An image has over {MOST_BYTES:,} bytes. Make it smaller.")


def _upright_rgb(image: Any) -> Any:
    import PIL.Image
    import PIL.ImageOps

    # Only the header has been read so far.
    if image.width * image.height > MOST_PIXELS:
        raise RequestError(_TOO_MANY_PIXELS)
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # `convert` would cut these off at 255.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        paper = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
