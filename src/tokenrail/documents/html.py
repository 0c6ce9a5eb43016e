"""The text that a browser shows of an HTML file, by inscriptis. No script runs."""

import re
from pathlib import Path
from typing import Any

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from inscriptis.model.tag import CustomHtmlTagHandlerMapping
from lxml import etree
from w3lib.encoding import html_body_declared_encoding

from tokenrail.documents.limits import MOST_MARKUP_BYTES, require_within
from tokenrail.documents.plain import require_text
from tokenrail.files import open_text

# It marks a cell's start, as a tab would be collapsed. Unicode keeps it for such private use.
_CELL = "\ufdd0"
_BLOCKS = (
    *("tr", "caption", "section", "center", "hr", "dl", "dt", "dd", "form", "fieldset", "legend"),
    *("details", "summary", "textarea"),
)
_UNSEEN = ("template", "iframe", "datalist", "rp", "rt", "audio", "video", "desc", "metadata")
_STYLES = {
    **CSS_PROFILES["strict"],
    **{tag: HtmlElement(display=Display.block) for tag in (*_BLOCKS, "ul", "ol")},
    **{tag: HtmlElement(display=Display.none) for tag in _UNSEEN},
    # Where a page leaves out `<body>`, lxml puts tags that it does not know into the head.
    "head": HtmlElement(display=Display.block),
    "table": HtmlElement(display=Display.block, margin_before=1),
}
# inscriptis would draw cells side by side, and so mix the lines of one with those of the next.
_NO_TABLES: Any = dict.fromkeys(("table", "tr", "td", "th"))
# A browser shows what follows these tags, and lxml does not.
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
# lxml reads these, as themselves or as references, but refuses a text that has one.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#0*(?:[1-8]|1[124-9]|2\d|3[01]);"
    r"|&#x0*(?:[1-8bcef]|1[\da-f]);",
    re.IGNORECASE,
)
_DISPLAY = re.compile(r"(?<![\w-])display\s*:\s*([\w-]+)[^;]*", re.IGNORECASE)
# A row with a longer cell only lays out a page.
_LONGEST_CELL = 200
_LINES_OF_A_CELL = ("p", "div", "br", "li", "ul", "ol", *(f"h{level}" for level in range(1, 7)))
_UNSEEN_INPUTS = ("hidden", "password", "submit", "reset", "button", "image", "file")


def read_html(path: Path, encoding: str | None = None) -> str:
    require_within(MOST_MARKUP_BYTES, path.stat().st_size, "bytes of HTML")
    declared = html_body_declared_encoding(path.read_bytes())
    try:
        with open_text(path, encoding=declared or encoding) as file:
            markup = file.read()
    except UnicodeError:
        if not (declared and encoding):
            raise
        # The page is wrong about itself, and the caller knows better.
        with open_text(path, encoding=encoding) as file:
            markup = file.read()
    return text_of_html(require_text(markup))


def text_of_html(markup: str) -> str:
    """A blank line ends a paragraph. A table's row is a line, with tabs between its cells."""
    # Without `huge_tree`, all that follows 256 unclosed tags would be dropped.
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    root = etree.fromstring(_CONTROL.sub(" ", _END_OF_PAGE.sub("", markup)).encode(), parser)
    if root is None:
        return ""
    _show_controls(root)
    _simplify_displays(root)
    _mark_superscripts(root)
    _mark_cells(root)
    for element in root.xpath("/*/*//*[@hidden]"):
        element.set("style", "display: none")
    for item in root.xpath("//ol[@start]/li[1][not(@value)]"):
        item.set("value", item.getparent().get("start"))
    handlers = CustomHtmlTagHandlerMapping(_NO_TABLES, _NO_TABLES)
    try:
        page = Inscriptis(root, ParserConfig(_STYLES, custom_html_tag_handler_mapping=handlers))
    except RecursionError:
        raise ValueError("its tags are nested too deeply. Print it to a PDF") from None
    lines = (line.removeprefix(_CELL) for line in page.get_text().split("\n"))
    text = "\n".join("\t".join(map(str.strip, line.split(_CELL))).rstrip() for line in lines)
    return re.sub(r"\n{3,}", "\n\n", text).strip("\n").replace("\xad", "")


def _show_controls(root: Any) -> None:
    """Put the value that a form's control shows into its text."""
    for control in root.iter("input"):
        kind = control.get("type", "").lower()
        if kind in ("checkbox", "radio"):
            control.text = " ☒ " if "checked" in control.attrib else " ☐ "
        elif kind not in _UNSEEN_INPUTS:
            control.text = f" {control.get('value', '')} "
    for menu in list(root.iter("select")):
        chosen = menu.xpath(".//option[@selected]") or menu.xpath(".//option")[:1]
        menu.text = f" {', '.join(option.xpath('string()') for option in chosen)} "
        del menu[:]


def _simplify_displays(root: Any) -> None:
    """inscriptis takes any `display` but a bare "block" or "none" for "inline"."""
    for element in root.xpath("//*[@style]"):
        if not (displays := _DISPLAY.findall(element.get("style"))):
            continue
        kind = displays[-1].lower()
        is_inline = kind.startswith("inline") or kind in ("contents", "table-cell")
        plain = "none" if kind == "none" else "inline" if is_inline else "block"
        element.set("style", _DISPLAY.sub(f"display: {plain}", element.get("style")))
        if kind.endswith(("flex", "grid", "table-row")):
            for child in element:
                child.tail = f" {child.tail or ''}"


def _mark_superscripts(root: Any) -> None:
    """Keep the digits of "10³" or of a footnote's mark from joining the number before them."""
    for raised in root.xpath("//sup"):
        before = raised.xpath("string(preceding-sibling::node()[1])")
        if before[-1:].isdecimal() and raised.xpath("string()")[:1].isdecimal():
            raised.text = f"^{raised.text or ''}"


def _mark_cells(root: Any) -> None:
    for row in root.xpath("//tr[*[2]][not(.//table)]"):
        if all(len(cell.xpath("normalize-space()")) <= _LONGEST_CELL for cell in row):
            for line in row.iter(*_LINES_OF_A_CELL):
                line.tag, line.text = "span", f" {line.text or ''}"
                line.tail = f" {line.tail or ''}"
    for cell in root.iter("td", "th"):
        # A cell that is one paragraph stays on its row's line.
        inner = cell
        while len(inner) == 1 and inner[0].tag in ("p", "div") and not (inner.text or "").strip():
            inner = inner[0]
            inner.tag = "span"
        cell.text = _CELL + (cell.text or "")
