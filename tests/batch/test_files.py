import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrail.batch.csv_records import read_records
from tokenrail.batch.readers import read_rows
from tokenrail.batch.writers import writer_for


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("later", ["fine", '"fine"', '"two\nlines"', '"open again'])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_an_open_quote_costs_its_own_row_alone(separator, later, ending, tmp_path):
    text = f'id,prompt\n1,ok\n2,"Best phone ever\n3,bad\n4,{later}\n5,meh'
    path = tmp_path / "in.csv"
    path.write_bytes(text.replace(",", separator).replace("\n", ending).encode())
    rows = list(read_rows(path, ["prompt"]))
    prompts = ["ok", "Best phone ever", "bad", later.strip('"'), "meh"]
    assert [row.fields["prompt"] for row in rows] == prompts
    assert [bool(row.error) for row in rows] == [False, True, False, later == '"open again', False]
    assert "Line 3 opens a quote" in rows[1].error


@pytest.mark.parametrize(
    ("separator", "lines"),
    [
        *((each, ['1,"Best ever,x', "2,bad,y", '3,a pizza of 12",z']) for each in "\t|"),
        ("\t", ['1,"Best ever', "", "2,bad,y", "3,short", '4,say,"']),
        # Together, these would be a record of another width than the header.
        *((each, ['1,"Best ever,x', "2,bad,y", '3,fine,12"']) for each in "\t,;"),
        *((each, ['1,x,"Best ever', '2,12",y']) for each in "\t,;"),
    ],
)
def test_a_quote_that_a_later_row_happens_to_close_swallows_no_row(separator, lines, tmp_path):
    path = tmp_path / "in.tsv"
    path.write_text("\n".join(["id,prompt,note", *lines, "9,last,z"]).replace(",", separator))
    first, *others = read_rows(path, ["prompt"])
    assert "Line 2 opens a quote" in first.error
    assert [row.fields["id"] for row in others] == [*(line[0] for line in lines[1:] if line), "9"]


@pytest.mark.parametrize(
    ("separator", "text"),
    [("\t", "One\n\nTwo"), ("\t", "Tea\t3\nJam\t4"), ("\t", "A\nb\tc\nd"), (",", "Hi\nthanks, Bo")],
)
def test_a_quoted_cell_may_have_lines_and_separators(separator, text, tmp_path):
    with (path := tmp_path / "in.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "prompt"], [1, text]])
    assert list(read_rows(path, ["prompt"])) == [({"id": "1", "prompt": text}, None)]


def test_a_job_that_began_with_rows_in_a_quote_goes_on_so(cli, loaded_once, tmp_path):
    (source := tmp_path / "in.tsv").write_text('id\tprompt\n1\t"a\n2\tb"\n3\tc\n')
    command = ["batch", source, output := tmp_path / "out.jsonl", "-m", "tiny", "--choice", "x"]
    assert "has 3 rows" in cli(*command).output
    state = tmp_path / "out.jsonl.tokenrail"
    state.write_text(state.read_text().replace('"keeps_rows_in_quotes": true,', ""))
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    assert "has 2 rows. 1 were done before" in cli(*command).output
    assert '"id": "3"' in output.read_text().splitlines()[1]


@given(st.lists(st.lists(st.text('a,"\n\r '), min_size=2, max_size=3), max_size=4))
def test_what_the_csv_module_writes_is_read_back(table):
    file = io.StringIO(newline="")
    csv.writer(file).writerows(table)
    file.seek(0)
    assert [(cells, is_open) for _, cells, is_open in read_records(file, ",")] == [
        (cells, False) for cells in table
    ]


def test_a_quote_inside_a_line_is_no_error(tmp_path):
    (tmp_path / "in.csv").write_text('prompt\n5" screen\n"Best" ever\n')
    rows = list(read_rows(tmp_path / "in.csv", ["prompt"]))
    assert rows == [({"prompt": '5" screen'}, None), ({"prompt": '"Best" ever'}, None)]


def test_a_first_line_that_is_an_array_is_one_bad_row(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('[1]\n{"prompt": "a"}\n')
    assert [bool(row.error) for row in read_rows(path, [])] == [True, False]
    path.write_text('[\n{"prompt": "a"}\n]\n')
    assert [row.fields for row in read_rows(path, [])] == [{"prompt": "a"}]


def test_numbers_stay_numbers_and_formulas_cannot_run(tmp_path):
    numbers = ["-5", "+5", "-0.5", "-.5", "-1e-3", "-1,234.50", "-3,5", "-12%"]
    formulas = ["-1+1", "=1", "-A1", "+1(2)", "-5\n=1", "@x", "-"]
    writer = writer_for(tmp_path / "out.csv", ["cell"], {})
    writer.resume()
    writer.write(iter({"cell": cell} for cell in numbers + formulas))
    with writer.path.open(newline="") as file:
        cells = [row["cell"] for row in csv.DictReader(file)]
    assert cells == numbers + ["'" + formula for formula in formulas]
