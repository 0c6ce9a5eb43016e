"""The text of a Word file with its tracked changes accepted, by mammoth."""

import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

import mammoth
from lxml import etree

from tokenrail.documents.html import text_of_html
from tokenrail.documents.limits import MOST_MARKUP_BYTES, require_within
from tokenrail.types.document import Document

# The start of a .doc file, and of any Office file that has a password.
_OLE = b"\xd0\xcf\x11\xe0"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, etree.XMLSyntaxError, ExpatError)
# The elements whose words mammoth does not read.
_UNREAD = {
    "altChunk": "embedded documents",
    "OLEObject": "embedded documents",
    "chart": "charts",
    "relIds": "SmartArt",
    "oMath": "equations",
}
_WRAPPERS = ("hyperlink", "fldSimple", "customXml", "dir", "bdo", "ruby", "rubyBase")
_NOTES = ("word/footnotes.xml", "word/endnotes.xml")
# They have no text, and would take most of the time for a short file.
_STYLES = ("word/styles.xml", "word/numbering.xml")
_LINK_BACK = re.compile(r' <a href="#(?:foot|end)note-ref-\d+">↑</a>')


def read_word(path: Path) -> Document:
    try:
        parts = _xml_parts(path)
        name = _main_part(parts)
        root = _parsed(parts[name])
        _add_margins(root, parts)
        notes = {each: _parsed(parts[each]) for each in _NOTES if each in parts}
        parts |= {each: _simplified(tree) for each, tree in {name: root, **notes}.items()}
        markup = _as_html(parts)
    except _DAMAGE:
        raise ValueError(
            "it is damaged, or is not a Word file. Open it in Word, and save it as .docx"
        ) from None
    unread = {
        what: None for tag, what in _UNREAD.items() if root.find(f".//{{*}}{tag}") is not None
    }
    warning = f"Its {' and '.join(unread)} are not read. If they count, save it as a PDF."
    # A hyphen that does not break is still the hyphen of an order's number.
    text = text_of_html(_LINK_BACK.sub("", markup)).replace("\u2011", "-")
    return Document(text, warning=warning if unread else None)


def _xml_parts(path: Path) -> dict[str, bytes]:
    """The file's XML, by name. Its pictures and attachments are never unpacked."""
    with path.open("rb") as file:
        if file.read(len(_OLE)) == _OLE:
            raise ValueError(
                "it is encrypted, or is an old .doc file. Save it as .docx with no password"
            )
        archive = zipfile.ZipFile(file)
        members = [each for each in archive.infolist() if each.filename.endswith((".xml", ".rels"))]
        require_within(MOST_MARKUP_BYTES, sum(each.file_size for each in members), "bytes unpacked")
        # A zip bomb may lie about its size, and only `read(size)` unpacks no more than that.
        return {each.filename: archive.open(each).read(each.file_size) for each in members}


def _parsed(xml: bytes) -> Any:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False))


def _main_part(parts: dict[str, bytes]) -> str:
    links = _parsed(parts["_rels/.rels"])
    targets = {link.get("Type", "").rpartition("/")[2]: link.get("Target", "") for link in links}
    return targets["officeDocument"].lstrip("/")


def _add_margins(root: Any, parts: dict[str, bytes]) -> None:
    """Put the headers before the body and the footers after it, as mammoth reads neither."""
    body = root.find("{*}body")
    if body is None:
        raise KeyError("body")
    for kind in ("header", "footer"):
        names = sorted(name for name in parts if re.fullmatch(rf"word/{kind}\d*\.xml", name))
        # Sections often repeat one header.
        trees = [_parsed(parts[name]) for name in names]
        margins = {"".join(tree.itertext()): tree for tree in trees}
        blocks = [block for margin in margins.values() for block in margin]
        at = 0 if kind == "header" else len(body)
        body[at:at] = blocks


def _simplified(root: Any) -> bytes:
    """A part with no hidden text or pictures, and with all its other text where mammoth looks."""
    etree.strip_tags(root, *(f"{{*}}{tag}" for tag in _WRAPPERS))
    etree.strip_elements(root, "{*}blip", "{*}imagedata", "{*}rt")
    for tag, plainer in (("cr", "br"), ("ptab", "tab")):
        for element in root.findall(f".//{{*}}{tag}"):
            element.tag = element.tag.removesuffix(tag) + plainer
    for line_break in root.iter("{*}br"):
        # mammoth drops the break of a page or a column, and so joins the words around it.
        line_break.attrib.clear()
    # mammoth reads a text box from its copy for old versions of Word, which a Strict file lacks.
    for drawing in root.findall(".//{*}drawing"):
        if boxes := drawing.findall(".//{*}txbxContent"):
            drawing.tag, drawing[:] = drawing.tag.removesuffix("drawing") + "pict", boxes
    for menu in root.findall(".//{*}fldChar/{*}ffData/{*}ddList"):
        _show_choice(menu)
    for switch in root.findall(".//{*}r/{*}rPr/{*}vanish"):
        if not {"0", "false", "off"}.intersection(switch.values()):
            switch.getparent().getparent().clear()
    return etree.tostring(root)


def _show_choice(menu: Any) -> None:
    """Write the choice of an old form's drop-down list, of which Word saves only the number."""
    w = menu.tag.removesuffix("ddList")
    entries = [entry.get(f"{w}val") for entry in menu.iterfind(f"{w}listEntry")]
    chosen = next((int(result.get(f"{w}val")) for result in menu.iterfind(f"{w}result")), 0)
    run = menu.getparent().getparent().getparent()
    etree.SubElement(run, f"{w}t").text = "".join(entries[chosen : chosen + 1])


def _as_html(parts: dict[str, bytes]) -> str:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in parts.keys() - _STYLES:
            archive.writestr(name, parts[name])
    # With no styles, a list's items are paragraphs. mammoth would not give them Word's numbers.
    return mammoth.convert_to_html(
        file, convert_image=lambda image: [], include_default_style_map=False
    ).value
