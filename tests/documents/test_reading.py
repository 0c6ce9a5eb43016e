import os
import shutil
import socket
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import docx
import pytest
from docx.oxml import parse_xml
from reportlab.lib.utils import ImageReader

from tests.documents.makers import SCAN, save_pdf, save_word
from tokenrail import RequestError
from tokenrail.documents import limits, read_document

INVOICE = """<!doctype html><meta charset="utf-8"><title>Tab</title>
<style>h2 { break-before: page }</style><script>document.title = "script"</script>
<h1>Invoice № 17</h1>
<p>Zoë Müller's <b>of</b>fice,<br>Straße 5</p>
<table><tr><th>Item<th>Price<tr><td>Waffle iron<td>$<span>12</span>.50</table>
<h2>Terms</h2><p hidden>Draft</p><p style="display: none">Old</p><p>Pay by 3 May.</p>"""
NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
    'xmlns:v="urn:schemas-microsoft-com:vml"'
)


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.txt", "a.MD"])
def test_a_text_is_the_same_however_it_was_saved(name, encoding, tmp_path):
    path = write(tmp_path / name, "# Zoë\r\n\r\n*東京*\r\n".encode(encoding))
    document = read_document(path)
    assert (document.text, document.page_at(0)) == ("# Zoë\n\n*東京*\n", None)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            INVOICE,
            "Invoice № 17\n\nZoë Müller's office,\nStraße 5\n\nItem\tPrice\nWaffle iron\t$12.50\n\n"
            "Terms\n\nPay by 3 May.",
        ),
        ("<table><tr><td><p>a</p><td><td><div><p>c</table>", "a\t\tc"),
        ("<table><tr><td><p>a<p>b<td><p>c<p>d</table>", "a b\tc d"),
        (f"<table><tr><td><p>a<p>{'b' * 201}<td><p>c<p>d</table>", f"a\n\n{'b' * 201}\n\nc\n\nd"),
        ("<ol start=3><li>a<li>b</ol><dl><dt>c<dd>d</dl>", "3. a\n4. b\nc\nd"),
        ("<title>Tab</title><main>a<section hidden>b</section></main><p>c", "a\n\nc"),
        ("<pre>a\n b</pre>", "a\nb"),
        ("To<input value=Al><input type=hidden value=x><input type=radio checked>", "To Al ☒"),
        ("<select><option>a<option selected>b</select>", "b"),
        ("<font>" * 400 + "deep", "deep"),
        ("<html><body>a</body></html><p>b", "a\n\nb"),
        ('<?xml version="1.0" encoding="UTF-8"?><html><body>é</body></html>', "é"),
        ("<p>é</p>".encode("utf-16"), "é"),
        ('<meta charset="iso-8859-1"><p>é €5</p>'.encode("cp1252"), "é €5"),
        ('<meta charset="shift_jis"><p>東京</p>'.encode("shift_jis"), "東京"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_html_reads_as_it_is_shown(markup, text, tmp_path):
    assert read_document(write(tmp_path / "a.html", markup)).text == text


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs chromium.")
def test_a_pdf_that_a_browser_printed_has_the_page_s_words(tmp_path):
    scripts = "<p dir=rtl>שלום עולם<p>𝒜<h2></h2><p dir=rtl>مرحبا بالعالم، السلام عليكم"
    page, pdf = write(tmp_path / "a.html", INVOICE + scripts), tmp_path / "a.pdf"
    flags = ["--headless", "--no-sandbox", "--no-pdf-header-footer", f"--print-to-pdf={pdf}"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--disable-background-networking"]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)
    document = read_document(pdf)
    others, _, arabic = read_document(page).text.rpartition("\n")
    assert document.text[: document.page_starts[2]].split() == others.split()
    assert "عليكم" in document.text
    assert arabic in document.text or "Arabic or Hebrew may be out of order" in document.warning
    assert "Waffle iron $12.50" in document.text
    assert [document.page_at(document.text.index(word)) for word in ("12.50", "Terms")] == [1, 2]


def test_each_of_many_pages_has_its_number(tmp_path):
    pages = ["" if number == 26 else f"Page <{number}> ends" for number in range(1, 61)]
    document = read_document(save_pdf(tmp_path / "a.pdf", pages))
    assert (len(document.page_starts), document.warning) == (60, None)
    for number, page in enumerate(pages, 1):
        if page:
            start = document.text.index(page)
            assert document.page_at(start) == document.page_at(start + len(page) - 1) == number


def test_a_hyphen_at_a_line_s_end_stays(tmp_path):
    text = "The govern-\ning law is that of Baden-\nBaden."
    assert read_document(save_pdf(tmp_path / "a.pdf", [text])).text == text


def test_a_form_s_values_are_read(tmp_path):
    def form(canvas):
        canvas.drawString(50, 780, "Claim")
        canvas.acroForm.textfield(name="f1", tooltip="Name:", value="Zoë Roth", y=700)
        canvas.acroForm.textfield(name="unfilled", y=650)
        canvas.acroForm.checkbox(name="Urgent", checked=True, y=600)
        for value in ("card", "cash"):
            canvas.acroForm.radio(name="Paid", value=value, selected=value == "cash", y=550)

    text = read_document(save_pdf(tmp_path / "a.pdf", [form])).text
    assert text == "Claim\nName: Zoë Roth\nUrgent: ☒\nPaid: cash"


def stamped_scan(canvas):
    canvas.drawImage(ImageReader(SCAN), 0, 0, 595, 842)
    canvas.drawString(50, 20, "Scanned with a phone")


def test_scans_among_the_pages_are_named(tmp_path, caplog):
    document = read_document(save_pdf(tmp_path / "a.pdf", ["Cover", SCAN, stamped_scan]))
    assert document.text.startswith("Cover") and "Pages 2, 3 have pictures" in document.warning
    assert document.warning in caplog.text


def test_a_pdf_that_is_locked_only_against_changes_is_read(tmp_path):
    from reportlab.lib.pdfencrypt import StandardEncryption

    lock = StandardEncryption("", ownerPassword="secret", canModify=0)
    assert read_document(save_pdf(tmp_path / "a.pdf", ["Open"], encrypt=lock)).text == "Open"


def test_a_word_file_has_its_margins_and_tables(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Acme & Sons"
    document.sections[0].footer.paragraphs[0].text = "VAT <17>"
    document.add_heading("Invoice")
    document.add_paragraph("First", "List Number")
    paragraph = document.add_paragraph("Total:\t5\ndue")
    paragraph.add_run("hidden").font.hidden = True
    paragraph.add_run(" now").font.hidden = False
    table = document.add_table(2, 2)
    for cell, text in zip(table._cells, ["Item", "Price", "Tea", "2.50"], strict=True):
        cell.text = text
    document.save(tmp_path / "a.docx")
    assert read_document(tmp_path / "a.docx").text == (
        "Acme & Sons\n\nInvoice\n\nFirst\n\nTotal: 5\ndue now\n\nItem\tPrice\nTea\t2.50\n\nVAT <17>"
    )


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


BOX = f"<w:pict><v:shape><v:textbox><w:txbxContent><w:p>{run('Box')}</w:p></w:txbxContent>"
BOX += "</v:textbox></v:shape></w:pict>"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins>{run(60)}</w:ins>", "60"),
        (f"<w:moveFrom>{run('a')}</w:moveFrom>{run('b')}<w:moveTo>{run('a')}</w:moveTo>", "ba"),
        (f"<w:sdt><w:sdtContent>{run('Lea')}</w:sdtContent></w:sdt>", "Lea"),
        (f"<w:fldSimple w:instr='DATE'>{run('3 May')}</w:fldSimple>", "3 May"),
        (f"{run('A')}<w:r><w:noBreakHyphen/></w:r>{run(1)}", "A-1"),
        (
            f"<w:r><mc:AlternateContent><mc:Choice Requires='v'>{BOX}</mc:Choice>"
            f"<mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent></w:r>",
            "Box",
        ),
        (f"<w:r>{BOX.replace('w:pict', 'w:drawing')}</w:r>", "Box"),
        (
            "<w:r><w:fldChar w:fldCharType='begin'><w:ffData><w:ddList><w:result w:val='1'/>"
            "<w:listEntry w:val='No'/><w:listEntry w:val='Yes'/></w:ddList></w:ffData></w:fldChar>"
            "</w:r><w:r><w:fldChar w:fldCharType='end'/></w:r>",
            "Yes",
        ),
    ],
    ids=[
        "tracked change",
        "move",
        "control",
        "field",
        "hyphen",
        "text box",
        "new box",
        "drop-down",
    ],
)
def test_word_s_own_constructs(content, text, tmp_path):
    document = docx.Document()
    document.element.body.insert(0, parse_xml(f"<w:p {NAMESPACES}>{content}</w:p>"))
    document.save(tmp_path / "a.docx")
    assert read_document(tmp_path / "a.docx").text == text


def test_what_a_word_file_embeds_is_said_to_be_unread(tmp_path):
    document = docx.Document(save_word(tmp_path / "a.docx", "See below"))
    document.element.body.insert(1, parse_xml(f"<w:altChunk {NAMESPACES}/>"))
    document.save(tmp_path / "a.docx")
    assert "embedded documents are not read" in read_document(tmp_path / "a.docx").warning


def with_part(path, change, name="word/document.xml"):
    with zipfile.ZipFile(path) as old:
        parts = {each: old.read(each) for each in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for each, data in (parts | {name: change(parts.get(name))}).items():
            new.writestr(each, data)
    return path


def cut_short(path):
    return write(path, path.read_bytes()[:-400])


def sparse(path):
    with path.open("wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)


def bomb(path):
    return with_part(save_word(path, "a"), lambda xml: xml + b" " * limits.MOST_MARKUP_BYTES)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", lambda path: save_pdf(path, [SCAN, "", SCAN]), "a scan.*OCR"),
        ("a.pdf", lambda path: save_pdf(path, [stamped_scan]), "a scan.*OCR"),
        ("a.pdf", lambda path: save_pdf(path, [""]), "no text"),
        ("a.pdf", lambda path: save_pdf(path, ["a"], encrypt="secret"), "encrypted.*no password"),
        ("a.pdf", lambda path: cut_short(save_pdf(path, ["a"])), "damaged.*again"),
        ("a.pdf", lambda path: write(path, "<h1>Not found</h1>"), "not a PDF"),
        ("a.pdf", sparse, "too large.*Split"),
        ("a.pdf", lambda path: path.touch(), "empty"),
        ("a.pdf", lambda path: None, "No such file"),
        ("a.pdf", lambda path: path.mkdir(), "a folder"),
        ("a.txt", os.mkfifo, "not an ordinary file"),
        ("a.txt", lambda path: write(path, b"caf\xe9"), "not utf-8.*--encoding"),
        ("a.txt", lambda path: write(path, b"PK\3\4\0\0"), "binary"),
        ("a.txt", lambda path: write(path, "a" * (limits.MOST_CHARACTERS + 1)), "too large"),
        ("a.html", lambda path: write(path, "<script>draw()</script>"), "no text"),
        ("a.html", lambda path: write(path, "<div>" * 5000 + "a"), "nested too deeply"),
        ("a.docx", lambda path: write(path, b"\xd0\xcf\x11\xe0" * 9), "encrypted"),
        ("a.docx", lambda path: cut_short(save_word(path, "a")), "damaged"),
        ("a.docx", lambda path: with_part(save_word(path, "a"), lambda x: x[:-9]), "damaged"),
        ("a.docx", bomb, "too large"),
        ("a.doc", lambda path: write(path, "a"), "extension.*docx"),
        ("a.csv", lambda path: write(path, "a"), "extension"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(name, make, cause, tmp_path):
    make(tmp_path / name)
    with pytest.raises(RequestError, match=f"{name}: .*{cause}"):
        read_document(tmp_path / name)


def test_a_zip_that_understates_its_size_is_not_unpacked(tmp_path):
    path = bomb(tmp_path / "a.docx")
    size = struct.pack("<I", zipfile.ZipFile(path).getinfo("word/document.xml").file_size)
    write(path, path.read_bytes().replace(size, struct.pack("<I", 1000)))
    read_document(save_word(tmp_path / "imports.docx", "a"))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="damaged"):
            read_document(path)
        assert tracemalloc.get_traced_memory()[1] < limits.MOST_MARKUP_BYTES / 4
    finally:
        tracemalloc.stop()


def test_a_pdf_is_measured_unpacked_but_for_its_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenrail.documents.pdf.MOST_UNPACKED_BYTES", 3000)
    monkeypatch.setattr("reportlab.rl_config.useA85", False)
    assert read_document(save_pdf(tmp_path / "a.pdf", ["Cover", SCAN])).text.strip() == "Cover"
    with pytest.raises(RequestError, match="too large"):
        read_document(save_pdf(tmp_path / "a.pdf", ["a" * 3000], pageCompression=True))


def test_a_reader_fetches_nothing(tmp_path):
    other = write(tmp_path / "other.txt", "elsewhere")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        entities = f'[<!ENTITY a SYSTEM "{url}"><!ENTITY b SYSTEM "{other.as_uri()}">]'
        page = f'<!DOCTYPE html SYSTEM "{url}"><link rel=stylesheet href="{url}">'
        page += f'<img src="{url}"><iframe src="{other.as_uri()}"></iframe>Here'
        assert read_document(write(tmp_path / "a.html", page)).text == "Here"
        word = with_part(
            save_word(tmp_path / "a.docx", "Here"),
            lambda xml: xml.replace(b"?>", f"?><!DOCTYPE d {entities}>".encode(), 1).replace(
                b"Here", b"Here&a;&b;"
            ),
        )
        with pytest.raises(RequestError, match="damaged"):
            read_document(word)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    monkeypatch.delitem(sys.modules, "tokenrail.documents.pdf", raising=False)
    monkeypatch.delattr("tokenrail.documents.pdf", raising=False)
    with pytest.raises(RequestError, match="documents extra"):
        read_document(save_pdf(tmp_path / "a.pdf", ["a"]))


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            '<div style="display:flex"><b>Qty</b><b>2</b></div><p style="display:grid">5',
            "Qty 2\n\n5",
        ),
        ('a <p style="color: red; DISPLAY:none !important">b</p>', "a"),
        ("$19<sup>99</sup> on the 3<sup>rd</sup>", "$19^99 on the 3rd"),
        ("<table><tr><td><p>Lamp</p><p>brass<br>tall</p><td>2</table>", "Lamp brass tall\t2"),
        ('<table><tr><td>a\x0bb\x1a<td><input value="c&#1;d"></table>', "a b\tc d"),
    ],
)
def test_html_joins_no_values_and_splits_no_row(markup, text, tmp_path):
    assert read_document(write(tmp_path / "a.html", markup)).text == text


def test_a_given_encoding_serves_where_the_declared_one_cannot(tmp_path):
    (path := tmp_path / "a.html").write_bytes('<meta charset="utf-8">Zoë'.encode("cp1252"))
    assert read_document(path, "cp1252").text == "Zoë"


def test_a_word_file_s_page_break_parts_two_words(tmp_path):
    document = docx.Document()
    for words in (paragraph := document.add_paragraph()).add_run("end 12"), paragraph.add_run("34"):
        words.add_break(docx.enum.text.WD_BREAK.PAGE)
    document.save(path := tmp_path / "a.docx")
    assert read_document(path).text == "end 12\n34"


def test_a_hyphen_that_a_pdf_calls_soft_stays_beside_a_digit(tmp_path, monkeypatch):
    path = save_pdf(tmp_path / "a.pdf", ["-"])
    printed = "INV\xad7: \xad5.00, as agr\xadeed"
    monkeypatch.setattr("pypdfium2.PdfTextPage.get_text_range", lambda _: printed)
    assert read_document(path).text == "INV-7: -5.00, as agreed"
