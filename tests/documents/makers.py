"""Documents, made by the libraries that people make them with."""

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCAN = Image.new("L", (60, 80), 200)


def save_pdf(path, pages, **options):
    """A page is its text, or a picture that covers it, or a function that draws it."""
    canvas = Canvas(str(path), **options)
    for page in pages:
        if isinstance(page, str):
            text = canvas.beginText(50, 780)
            text.textLines(page)
            canvas.drawText(text)
        elif isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, 595, 842)
        else:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return path


def save_word(path, *paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.save(path)
    return path
