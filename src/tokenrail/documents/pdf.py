"""The text of a PDF file, page by page, by PDFium."""

import contextlib
import math
import mmap
import re
import threading
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from tokenrail.documents.limits import (
    MOST_CHARACTERS,
    MOST_PAGES,
    MOST_UNPACKED_BYTES,
    require_within,
)
from tokenrail.documents.pdf_forms import filled_in
from tokenrail.pacing import checkpoint
from tokenrail.types.document import Document

# No two threads may be inside PDFium at once, even for different files.
_PDFIUM = threading.Lock()
# PDFium keeps all that it has parsed until the file is closed.
_PAGES_AT_ONCE = 25
# PDFium's codes for a hyphen at the end of a line, after which it puts no line break.
_HYPHEN = re.compile("[\x02\ufffe]")
# Some fonts give it for every hyphen. A real one stands only between letters.
_PRINTED_SOFT_HYPHEN = re.compile(r"(?<![^\W\d])\xad|\xad(?![^\W\d])")
_JUNK = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\ufeff\uffff\ue000-\uf8ff]")
# Latin ligatures, the shapes of Arabic and Hebrew letters, and radicals in place of Han characters.
_GLYPH_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2e80-\u2fdf]")
_RIGHT_TO_LEFT = re.compile("[\u05b0-\u05f2\u0620-\u065f\u066e-\u06d3]{2,}")
_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_IS_NOT_READ = re.compile(rb"/Subtype\s*/Image|/EmbeddedFile")
# So many bytes unpack to 4 MB at most.
_STEP = 4096
# A scanner may stamp this many characters on a page.
_LONGEST_STAMP = 80
_JUMBLED = "Its Arabic or Hebrew may be out of order. Prefer the file it was made of."
# A picture's longer side: 175 dots an inch on A4.
_PICTURE_PIXELS = 2048


class _Page(NamedTuple):
    text: str
    # Whether it shows something, and has no text for that.
    is_scan: bool
    # Whether PDFium gave words backwards. It may then have split and misplaced them too.
    is_jumbled: bool = False


def read_pdf(path: Path) -> Document:
    _refuse_bomb(path)
    pages: list[_Page] = []
    count, length = 1, 0
    while len(pages) < count:
        with _opened(path) as pdf:
            count = len(pdf)
            require_within(MOST_PAGES, count, "pages")
            for index in range(len(pages), min(len(pages) + _PAGES_AT_ONCE, count)):
                with contextlib.closing(pdf[index]) as page:
                    pages.append(_read_page(page))
                length += len(pages[-1].text)
                require_within(MOST_CHARACTERS, length, "characters")
    scans = tuple(number for number, page in enumerate(pages, 1) if page.is_scan)
    warning = _JUMBLED if any(page.is_jumbled for page in pages) else None
    return Document.of_pages([page.text for page in pages], warning=warning, scans=scans)


def picture_of_page(path: Path, number: int) -> Any:
    """Draw a page, counted from 1, as an image of Pillow's."""
    with _opened(path) as pdf, contextlib.closing(pdf[number - 1]) as page:
        # Its size does not depend on the page's, which a file may claim to be miles.
        scale = _PICTURE_PIXELS / max(page.get_size())
        with contextlib.closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")


def _refuse_bomb(path: Path) -> None:
    """Measure the compressed streams, as PDFium would unpack gigabytes. It leaves pictures be."""
    size = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start in (stream.end() for stream in _STREAM.finditer(data)):
            settings = data[max(start - _STEP, 0) : start].rpartition(b"obj")[2]
            if _IS_NOT_READ.search(settings):
                continue
            inflater = zlib.decompressobj()
            with contextlib.suppress(zlib.error):
                for at in range(start, len(data), _STEP):
                    checkpoint()
                    size += len(inflater.decompress(data[at : at + _STEP]))
                    require_within(MOST_UNPACKED_BYTES, size, "bytes unpacked")
                    if inflater.eof:
                        break


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, _PDFIUM, pypdfium2.PdfDocument(file) as pdf:
            if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise ValueError("it is an XFA form, which has no pages. Print it to a new PDF")
            pdf.init_forms()
            yield pdf
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ValueError("it is encrypted. Save a copy that needs no password") from None
        raise ValueError("it is damaged, or is not a PDF. Save or download it again") from None


def _read_page(page: Any) -> _Page:
    with contextlib.closing(page.get_textpage()) as layer:
        checkpoint(layer.count_chars() // 10 + 1)
        printed = layer.get_text_range()
        turned = _with_words_turned(layer) if _RIGHT_TO_LEFT.search(printed) else None
    printed = _HYPHEN.sub("-\n", turned or printed).replace("\r\n", "\n")
    printed = _PRINTED_SOFT_HYPHEN.sub("-", printed)
    # A font with no table of its characters gives the numbers of its glyphs.
    if len(_JUNK.findall(printed)) > max(len(printed), _LONGEST_STAMP) / 4:
        return _Page("", is_scan=True)
    text = _cleaned("\n".join([printed, *filled_in(page)]))
    is_scan = len(text) <= _LONGEST_STAMP and _looks_scanned(page, has_text=bool(text))
    return _Page(text, is_scan, is_jumbled=bool(turned))


def _with_words_turned(layer: Any) -> str | None:
    """The page's text mended, if PDFium gives Arabic or Hebrew words from their left end."""

    def from_the_right(word: re.Match[str]) -> str:
        first, last = layer.get_charbox(word.start()), layer.get_charbox(word.end() - 1)
        is_upright = math.cos(raw.FPDFText_GetCharAngle(layer, word.start())) > 0.9
        return word[0][::-1] if is_upright and first[0] < last[0] else word[0]

    codes = (raw.FPDFText_GetUnicode(layer, index) for index in range(layer.count_chars()))
    given = "".join(map(chr, codes))
    if (text := _RIGHT_TO_LEFT.sub(from_the_right, given)) == given:
        return None
    # A character past U+FFFF comes as its two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _cleaned(text: str) -> str:
    text = _GLYPH_FORMS.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
    lines = unicodedata.normalize("NFC", _JUNK.sub("", text)).strip().split("\n")
    return "\n".join(line.rstrip() for line in lines)


def _looks_scanned(page: Any, has_text: bool) -> bool:
    """Whether a page with no text shows anything, or one with a little is mostly pictures."""
    if not has_text:
        return any(page.get_objects(filter=[raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]))
    boxes = (each.get_bounds() for each in page.get_objects(filter=[raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area > page.get_width() * page.get_height() / 2
