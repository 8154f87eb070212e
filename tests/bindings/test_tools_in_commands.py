"""Tests of tool calls and reasoning in `generate`, `explain` and batch jobs."""

import csv
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from batches import read_records, write_rows
from scripted import scripted_engine
from tiltlm import Choice, Completion
from tiltlm.batch.columns import TOOL_FIELDS
from tiltlm.batch.digests import job_file_path
from tiltlm.cli.flags import EngineFlags, SamplingFlags
from tiltlm.cli.generate import _mark_steered_words
from tiltlm.engine import core_of
from tiltlm.ray import Worker

SCHEMA = {"type": "object", "properties": {"id": {"enum": [7]}}, "required": ["id"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("order", "stock")]
CALL = '<tool_call>\n{"name": "order", "arguments": {"id": 7}}\n</tool_call>'


def script(prompt):
    return "<think>Look\nit up</think>" + (CALL if prompt.startswith("tools:") else "The lake")


@pytest.fixture(autouse=True)
def scripted(run, monkeypatch):
    monkeypatch.setattr(EngineFlags, "load", lambda _: scripted_engine("hermes", script))
    Path("tools.json").write_bytes(json.dumps(TOOLS, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))


def test_generate_shows_reasoning_and_calls_apart_from_the_answer(run):
    flags = "--max-tokens", 200, "--reasoning-effort", "low"
    assert run("generate", "A", "--chat", *flags) == "reasoning: Look\n           it up\nanswer:    The lake\n"
    lines = run("generate", "A", "--tools", "tools.json", *flags, "--compare", "--ban", "key").splitlines()
    reply = ["reasoning: Look", "                      it up", '           tool call: order({"id": 7})']
    assert lines == [f"unsteered  {reply[0]}", *reply[1:], f"steered    {reply[0]}", *reply[1:]]
    record = json.loads(run("generate", "A", "--tools", json.dumps(TOOLS), "--tool-choice", "stock", *flags, "--json"))
    assert "effort: low" in record["prompt"] and record["tool_calls"][0]["function"]["name"] == "stock"


def test_only_the_flags_that_are_given_become_fields(run):
    assert SamplingFlags().request_fields() == {}
    given = SamplingFlags(tool_choice=' {"type": "x"}', parallel_tool_calls=False, tools=json.dumps(TOOLS[0]))
    assert given.request_fields() == {"tool_choice": {"type": "x"}, "parallel_tool_calls": False, "tools": TOOLS[:1]}
    assert "absent.json: No such file" in run("generate", "A", "--tools", "absent.json", status=2)
    assert "notes.txt: it is not valid JSON" in run("generate", "A", "--tools", "notes.txt", status=2)


def test_pplms_words_are_marked_in_the_answer_and_not_where_the_reasoning_has_them():
    engine = scripted_engine("hermes", script)
    pieces = [engine.tokenizer.encode(text) for text in ("<think>The lake</think>", "The", " lake")]
    choices = [
        Choice(**dict.fromkeys(Choice.__dataclass_fields__, 0) | {"winner": x}) for x in ("unsteered", "steered")
    ]
    trace = [choice for choice, piece in zip([None, *choices], pieces, strict=True) for _ in piece]
    sample = Completion(id=0, text="The lake", reasoning="The lake", token_ids=sum(pieces, []), trace=trace)
    marked = _mark_steered_words(sample, core_of(engine).vocabulary, chat=True)
    assert marked == [("The", False), (" ", False), ("lake", True)]


@pytest.mark.parametrize("table", ["out.csv", "out.parquet"])
def test_a_tables_columns_give_tools_and_get_reasoning_and_calls(run, table):
    forced = json.dumps({"type": "function", "function": {"name": "stock"}})
    rows = [["A", "", "", "high"], ["B", json.dumps(TOOLS), "auto", ""], ["C", json.dumps(TOOLS), forced, ""]]
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "tools", "Tool choice", "reasoning_effort"], *rows])
    run("batch", "in.csv", "--chat", "--max-tokens", 200, "--table", table, "-o", "out.jsonl", "--ordered")
    if table == "out.csv":
        cells = list(csv.DictReader(Path(table).read_text("utf-8-sig").splitlines(keepends=True)))
    else:
        cells = pyarrow.parquet.read_table(table).to_pylist()
    calls, records = [json.loads(row["tool_calls"] or "null") for row in cells], read_records()
    assert calls == [record.get("tool_calls") for record in records] and "effort: high" in records[0]["prompt"]
    assert [x and x[0]["function"]["name"] for x in calls] == [None, "order", "stock"]
    assert [(row["reasoning"], row["text"]) for row in cells] == [("Look\nit up", x) for x in ("The lake", "", "")]


def test_ignore_tools_reaches_our_own_rows_too(run):
    write_rows([{"prompt": "A", "tools": TOOLS}])
    run("batch", "in.jsonl", "-o", "out.jsonl", "--chat", "--ignore-tools")
    assert read_records()[0]["text"] == "The lake"


def test_a_job_does_not_resume_with_other_tools(run):
    write_rows([{"prompt": "A"}, {"prompt": "B"}])
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--tools", "tools.json", "--max-tokens", 200
    run(*job, "--limit", 1)
    Path("tools.json").write_text(json.dumps(TOOLS[:1]))
    assert "was made with tools" in run(*job, status=2) and read_records()[0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_a_job_from_before_tools_reads_its_rows_as_it_did(run, name):
    """It is begun on what such a release made of the first row, and its job file loses the newer fields."""
    unused = {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False, "reasoning_effort": "none"}
    lines = [{"custom_id": x, "url": "/v1/chat/completions"} for x in "ab"]
    body = {"messages": [{"role": "user", "content": "A"}]}
    first = {"prompt": "A", "metadata": {"tools": "saw"}} if name == "in.csv" else lines[0] | {"body": body}
    write_rows([first], "old.jsonl")
    run("batch", "old.jsonl", "-o", "out.jsonl")
    record = json.loads((path := job_file_path(Path("out.jsonl"))).read_text())
    for field in TOOL_FIELDS:
        record["job"]["field_defaults"]["request"].pop(field, None)
    path.write_text(json.dumps(record))
    write_rows([line | {"body": body | unused} for line in lines])
    Path("in.csv").write_text("prompt,tools\nA,saw\nB,drill\n")
    assert "1 rows (1 more were done before), 0 failed" in run("batch", name, "-o", "out.jsonl", stream="err")


def test_a_ray_data_worker_takes_tools_as_defaults_and_as_columns(monkeypatch):
    monkeypatch.setattr("tiltlm.ray.Engine", lambda _: scripted_engine("hermes", script))
    columns = {"messages": ['[{"role": "user", "content": "A"}]'] * 2}
    columns["tool_choice"] = ["required", '{"type": "function", "function": {"name": "stock"}}']
    records = map(json.loads, Worker("", defaults={"tools": TOOLS, "max_tokens": 200})(columns)["record"])
    assert [record["tool_calls"][0]["function"]["name"] for record in records] == ["order", "stock"]
