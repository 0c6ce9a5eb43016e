"""Image files as people have them, and as they should not be."""

import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.vision import data_url, encoded, noise
from tokenrail import RequestError
from tokenrail.documents.images import pages_of

RAMP = PIL.Image.linear_gradient("L").resize((40, 24))


def read(data):
    return [np.asarray(page, int) for page in pages_of(data_url(data))]


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return encoded(RAMP.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


def as_shadow():
    """Black throughout, and as clear as the ramp is bright."""
    image = PIL.Image.new("RGBA", RAMP.size)
    image.putalpha(RAMP.point(lambda value: 255 - value))
    return encoded(image)


@pytest.mark.parametrize(
    "write",
    [
        turned,
        as_shadow,
        lambda: encoded(RAMP),
        lambda: encoded(RAMP, "WEBP", lossless=True),
        lambda: encoded(RAMP.convert("P"), "GIF"),
        lambda: encoded(RAMP.convert("CMYK"), "JPEG", quality=95),
        lambda: encoded(PIL.Image.fromarray(np.asarray(RAMP, np.uint16) * 257)),
        lambda: encoded(PIL.Image.fromarray(np.asarray(RAMP, np.uint16) * 257), "TIFF"),
    ],
)
def test_a_file_gives_what_a_viewer_shows(write):
    (page,) = read(write())
    np.testing.assert_allclose(page, np.asarray(RAMP.convert("RGB")), atol=3)


def test_each_page_of_a_tiff_file_and_one_frame_of_an_animation():
    first, *rest = pages = [noise(seed) for seed in range(3)]
    np.testing.assert_array_equal(
        read(encoded(first, "TIFF", save_all=True, append_images=rest)), pages
    )
    assert len(read(encoded(first, "GIF", save_all=True, append_images=rest))) == 1


def claiming(side):
    data = bytearray(encoded(RAMP))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return data_url(data)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: claiming(30_000), "over 50,000,000 pixels"),
        (lambda: claiming(8_000), "over 50,000,000 pixels"),
        (lambda: data_url(bytes(20_000_003)), "over 20,000,000 bytes"),
        (lambda: data_url(encoded(noise(0))[:3000]), "damaged"),
        (lambda: data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n"), "none of JPEG, PNG"),
        (lambda: "https://example.invalid/a.png", "no URL is fetched"),
        (lambda: __file__, "no text is taken for a path"),
        (lambda: 7, "must be a data: URL"),
        (lambda: Path("missing.png"), "no file missing.png"),
    ],
)
def test_a_bad_image_is_refused_with_the_cause(source, cause):
    with pytest.raises(RequestError, match=cause):
        list(pages_of(source()))
