"""What was typed into a PDF's form or onto its pages, which PDFium keeps apart from their text."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from pypdfium2 import raw


def filled_in(page: Any) -> Iterator[str]:
    """A line for each of the page's notes, and `name: value` for each field that has a value."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            line = _line_of(annotation, page.formenv)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)
        if line:
            yield "\n".join(line.splitlines())


def _line_of(annotation: Any, form: Any) -> str:
    def entry(key: bytes) -> str:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, key)

    subtype = raw.FPDFAnnot_GetSubtype(annotation)
    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return ""
    if subtype != raw.FPDF_ANNOT_WIDGET:
        return entry(b"Contents") if subtype == raw.FPDF_ANNOT_FREETEXT else ""
    if form and raw.FPDFAnnot_GetFormFieldType(form, annotation) >= 0:
        name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
        name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
        value = _value_of(annotation, form)
    else:
        # Programs that merge files often lose the form, and keep its fields.
        name, value = entry(b"TU") or entry(b"T"), entry(b"V")
    return value and f"{name.rstrip(': ')}: {value}"


def _value_of(field: Any, form: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        return "☒" if raw.FPDFAnnot_IsChecked(form, field) else "☐"
    if kind == raw.FPDF_FORMFIELD_RADIOBUTTON and not raw.FPDFAnnot_IsChecked(form, field):
        return ""
    # A list's value may be a code, in place of the label that it shows.
    labels = [
        _string(raw.FPDFAnnot_GetOptionLabel, form, field, index)
        for index in range(raw.FPDFAnnot_GetOptionCount(form, field))
        if raw.FPDFAnnot_IsOptionSelected(form, field, index)
    ]
    return ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16."""
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
