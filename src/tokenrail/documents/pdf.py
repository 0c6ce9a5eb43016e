"""The text of a PDF file, page by page, by PDFium."""

import contextlib
import itertools
import re
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from tokenrail.documents.limits import MOST_CHARACTERS, MOST_PAGES, require_within
from tokenrail.documents.pdf_forms import filled_in
from tokenrail.pacing import checkpoint
from tokenrail.types.document import Document

# No two threads may be inside PDFium at once, even for different files.
_PDFIUM = threading.Lock()
# PDFium keeps all that it has parsed until the file is closed.
_PAGES_AT_ONCE = 25
_PAGE_BREAK = "\n\n"
# PDFium's codes for a hyphen at the end of a line, after which it puts no line break.
_HYPHEN = re.compile("[\x02\ufffe]")
_JUNK = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\ufeff\uffff\ue000-\uf8ff]")
# Latin ligatures, the shapes of Arabic and Hebrew letters, and radicals in place of Han characters.
_GLYPH_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2e80-\u2fdf]")
# A scanner may stamp this many characters on a page.
_LONGEST_STAMP = 80
_MOST_PAGES_NAMED = 20


class _Page(NamedTuple):
    text: str
    # Whether it shows something, and has no text for that.
    is_scan: bool


def read_pdf(path: Path) -> Document:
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
    scans = [number for number, page in enumerate(pages, 1) if page.is_scan]
    if scans and all(page.is_scan or not page.text for page in pages):
        raise ValueError("it is a scan, with no text that can be copied. Run OCR on it first")
    starts = itertools.accumulate((len(page.text + _PAGE_BREAK) for page in pages[:-1]), initial=0)
    return Document(_PAGE_BREAK.join(page.text for page in pages), tuple(starts), _warning(scans))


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
        printed = _HYPHEN.sub("-\n", layer.get_text_range()).replace("\r\n", "\n")
    # A font with no table of its characters gives the numbers of its glyphs.
    if len(_JUNK.findall(printed)) > max(len(printed), _LONGEST_STAMP) / 4:
        return _Page("", is_scan=True)
    text = _cleaned("\n".join([printed, *filled_in(page)]))
    return _Page(text, len(text) <= _LONGEST_STAMP and _looks_scanned(page, has_text=bool(text)))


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


def _warning(scans: list[int]) -> str | None:
    if not scans:
        return None
    named = ", ".join(map(str, scans[:_MOST_PAGES_NAMED]))
    if len(scans) > _MOST_PAGES_NAMED:
        named += f" and {len(scans) - _MOST_PAGES_NAMED:,} more"
    pages = f"Pages {named} have" if len(scans) > 1 else f"Page {named} has"
    return f"{pages} pictures in place of text. If they count, run OCR on the file first."
