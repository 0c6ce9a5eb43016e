"""`Generator` on the batches that Ray's own code makes, and takes back."""

import pyarrow
import pyarrow.parquet
import pytest
from ray.data.block import BlockAccessor

import tokenrail
from tokenrail.batch.readers import read_rows
from tokenrail.integrations.ray import Generator

FORMATS = ["numpy", "pandas", "pyarrow"]


@pytest.fixture(scope="module")
def generator(tiny_folder):
    return Generator(tiny_folder, tokenrail.Choice(["x"]), constraint_column="rule")


def mapped(generator, table, batch_format):
    batch = BlockAccessor.for_block(table).to_batch_format(batch_format)
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(generator(batch))).to_arrow()


@pytest.mark.parametrize("batch_format", FORMATS)
def test_nested_values(generator, batch_format):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    schema = {"type": "array", "items": {"enum": [7]}, "minItems": 1, "maxItems": 1}
    rules = [{"choice": ["a"]}, {"json": schema}, None, None]
    columns = {"prompt": [chat, chat, chat, None], "rule": rules, "text": [1, None, 3, 4]}
    done = mapped(generator, pyarrow.table(columns), batch_format).to_pydict()
    assert done["value"] == ['"a"', "[7]", '"x"', None] and done["prompt"] == columns["prompt"]
    assert done["error"] == [None, None, None, "The row has no 'prompt'."]
    assert done["input_text"][2:] == [3, 4]


@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize("prompts", [["a"], ["", None], ["a", None], []])
def test_a_result_has_one_type_in_every_batch(generator, batch_format, prompts):
    table = pyarrow.table({"prompt": pyarrow.array(prompts, pyarrow.string())})
    done = mapped(generator, table, batch_format)
    assert list(map(str, done.schema.types[1:])) == ["string", "string", "bool", "string", "string"]
    assert [error is None for error in done["error"].to_pylist()] == list(map(bool, prompts))


@pytest.mark.parametrize("batch_format", FORMATS)
def test_lists_of_one_length_stay_lists(generator, batch_format):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    table = pyarrow.table({"prompt": [chat, chat], "tags": [["a"], ["b"]]})
    done = mapped(generator, table, batch_format)
    assert done.select(table.column_names).equals(table) and done["text"].to_pylist() == ["x", "x"]


def test_an_object_that_ray_pickled_is_not_unpickled(tmp_path):
    table = BlockAccessor.batch_to_block({"prompt": ["a"], "thing": [object()]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    ((fields, _),) = read_rows(tmp_path / "a.parquet", ["prompt"])
    assert fields["prompt"] == "a" and isinstance(fields["thing"], bytes)
