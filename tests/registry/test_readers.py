import email.message
import json
import mailbox

import pytest

from tokenrail import ConfigError
from tokenrail.batch.readers import Reading, read_rows
from tokenrail.documents import read_document


def write_mailbox(path, bodies):
    box = mailbox.mbox(path)
    for body, subtype in bodies:
        message = email.message.EmailMessage()
        message["Label"] = "good"
        message.set_content(body, subtype=subtype)
        box.add(message)
    box.close()
    return path


def test_a_batch_reads_its_rows_and_examples_with_a_plugin(
    example_plugins, cli, tiny_folder, tmp_path
):
    bodies = [("Schön!", "plain"), ("<b>Hi</b>", "html"), ("It broke", "plain")]
    source, target = write_mailbox(tmp_path / "in.MBOX", bodies), tmp_path / "out.jsonl"
    examples = write_mailbox(tmp_path / "examples.mbox", [("I love it", "plain")])
    cli(
        *("batch", source, target, "--model", tiny_folder, "--classify", "body"),
        *("--choice", "good", "--choice", "bad", "--examples", examples),
    )
    first, second, third = map(json.loads, target.read_bytes().splitlines())
    assert (first["body"], first["error"], third["body"]) == ("Schön!", None, "It broke")
    assert second["error"] == "Row 2 cannot be read: the message has no plain text."


@pytest.fixture
def read_with(add_plugin, tmp_path):
    def read(reader):
        register = f"register('.csv.foo', {reader}); register('foo', lambda path: 1 / 0)"
        add_plugin("reader", f"@hookimpl\ndef register_readers(register): {register}")
        return list(read_rows(tmp_path / "in.csv.foo", ["body"], reading=Reading("cp1252")))

    return read


@pytest.mark.parametrize(
    ("reader", "rows"),
    [
        ("lambda path: [{1: path.name}]", [({"1": "in.csv.foo"}, None)]),
        ("lambda path: 'A text'", [({"body": "A text"}, None)]),
        ("lambda path, columns, encoding: {columns[0]: encoding}", [({"body": "cp1252"}, None)]),
        ("lambda path: [3, {}]", [({"item": "3"}, "Row 1 is not a mapping."), ({}, None)]),
    ],
)
def test_what_a_reader_may_return(reader, rows, read_with):
    assert read_with(reader) == rows


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        ("lambda path: {}['key']", "in.csv.foo: its reader raised KeyError"),
        ("lambda path: None", "its reader returned NoneType"),
        ("'nowhere:read'", "cannot be imported from nowhere:read"),
    ],
)
def test_a_reader_that_fails_is_named(reader, message, read_with):
    with pytest.raises(ConfigError, match=message):
        read_with(reader)


def test_a_plugin_adds_a_kind_of_document_or_replaces_a_reader(add_plugin, tmp_path):
    register = "register('.pdf', lambda path: 'By OCR'); register('.eml', lambda path: path.stem)"
    add_plugin("reader", f"@hookimpl\ndef register_readers(register): {register}")
    paths = [tmp_path / "scan.pdf", tmp_path / "mail.eml"]
    for path in paths:
        path.write_text("?")
    assert [read_document(path).text for path in paths] == ["By OCR", "mail"]
