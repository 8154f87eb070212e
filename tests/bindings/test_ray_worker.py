"""`Worker` on batches in each of Ray's formats, made by Ray's conversions, with no cluster."""

import json

import pandas
import pyarrow
import pytest
from ray.data.block import BlockAccessor

import tiny
from tiltlm import Ban
from tiltlm.batch.tasks import row_seed
from tiltlm.ray import Worker

ROWS = [
    {"id": 1, "prompt": "The lake", "n": 2, "stop_token_ids": [9], "controls": None, "text": "mine"},
    {"id": None, "prompt": "A key", "n": None, "stop_token_ids": None, "controls": None, "text": None},
    {"id": 3, "prompt": None, "n": 1, "stop_token_ids": None, "controls": None, "text": "no prompt"},
    {"id": 4, "prompt": "A", "n": 1, "stop_token_ids": [], "controls": [{"type": "ban", "phrases": ["a"]}], "text": ""},
]
FORMATS = {
    **{
        name: lambda x, name=name: BlockAccessor.for_block(x).to_batch_format(name)
        for name in ("numpy", "pandas", "pyarrow")
    },
    "plain pandas": pyarrow.Table.to_pandas,
    "nullable pandas": lambda table: table.to_pandas().convert_dtypes(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pandas.ArrowDtype),
}


@pytest.fixture(scope="module")
def worker(model_folder):
    return Worker(model_folder, defaults={"seed": 5, "max_tokens": 4}, dtype="float32", device="cpu")


def as_table(batch):
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_with_nulls_gives_the_same_records_in_every_format(worker, name):
    engine, output = tiny.engine(), as_table(worker(FORMATS[name](pyarrow.Table.from_pylist(ROWS)))).to_pylist()
    expected = engine.generate("The lake", id=1, n=2, stop_token_ids=[9], seed=row_seed(5, 1), max_tokens=4)
    expected += engine.generate("A key", seed=row_seed(5, "A key"), max_tokens=4)
    expected += engine.generate("A", id=4, controls=[Ban(["a"])], seed=row_seed(5, 4), max_tokens=4)
    assert "prompt" in output.pop(3)["error"]
    assert [(row["text"], row["error"]) for row in output] == [(sample.text, "") for sample in expected]
    assert [repr(json.loads(row["record"])["id"]) for row in output] == ["1", "1", "None", "4"]
    assert [row["input_text"] for row in output] == ["mine", "mine", None, ""]


def test_an_arrow_table_keeps_its_types_and_every_digit(worker):
    table = pyarrow.table({"id": [2**62 + 1, None], "prompt": [[5, 6], [7]]})
    output = worker(table)
    assert output.select(table.column_names) == table and json.loads(output["record"][0].as_py())["id"] == 2**62 + 1
    assert worker(table[:0]).column_names == output.column_names


def test_an_id_that_a_float_has_rounded_is_rejected(worker):
    output = worker(FORMATS["plain pandas"](pyarrow.table({"id": [2**62 + 1, None], "prompt": ["A", "B"]})))
    assert "id" in output["error"][0] and not output["error"][1]
