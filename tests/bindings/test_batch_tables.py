"""Tests of batch jobs with --table and --template, and of Parquet, JSON array and OpenAI batch inputs."""

import csv
import datetime
import decimal
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from openai.types import Completion as TextReply
from openai.types.chat import ChatCompletion

import tiny
from batches import read_records, write_rows
from tiltlm.batch.columns import PromptBuilder
from tiltlm.batch.output import OutputFile
from tiltlm.batch.reader import Source
from tiltlm.batch.tasks import row_seed
from tiltlm.evaluation.samples import read_samples
from tiltlm.spreadsheets import write_csv
from tiltlm_engine.base import parsers

PRODUCTS = 'Spring list\r\n\r\nName;Unit price;text\r\nCafé mug;-4,50;"two\nlines"\r\n=1+1;007;{name}\r\n'
JOB = "batch", "in.csv", "--template", "Describe {name} at {Unit price} {{ok}}", "--seed", 1, "--max-tokens", 5


def read_table(name, separator=","):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def test_a_table_comes_back_with_its_columns_and_the_text(run):
    Path("in.csv").write_bytes(PRODUCTS.encode("utf-8-sig"))
    run(*JOB, "--system", "Be brief", "--regex", "=[a-z]+", "--table", "out.csv")
    prompts = ["Describe Café mug at -4,50 {ok}", "Describe =1+1 at 007 {ok}"]
    chats = [[{"role": "system", "content": "Be brief"}, {"role": "user", "content": text}] for text in prompts]
    fields = {"max_tokens": 5, "controls": [{"type": "constraint", "regex": "=[a-z]+"}]}
    results = [tiny.engine().generate(messages=x, seed=row_seed(1, k), **fields)[0] for k, x in enumerate(chats)]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf") and len(read_records("out.csv.jsonl")) == 2
    assert read_table("out.csv", ";") == [
        ["Name", "Unit price", "text", "text_2", "finish_reason"],
        ["Café mug", "-4,50", "two\nlines", "'" + results[0].text, results[0].finish_reason],
        ["'=1+1", "007", "{name}", "'" + results[1].text, results[1].finish_reason],
    ]
    assert "made with system" in run(*JOB, "--chat", "--regex", "=[a-z]+", "--table", "out.csv", status=2)


def test_a_table_lists_samples_and_failures_in_input_order(run):
    write_rows([{"prompt": "A", "n": 2, "max_tokens": 20}, "{", {"prompt": "B", "max_tokens": 1}, {"prompt": "C"}])
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--choice", "yes", "--table", "out.tsv"
    run(*job, "--limit", 3, status=1)
    run(*job, status=1)
    header, *rows = read_table("out.tsv", "\t")
    assert header == ["prompt", "n", "max_tokens", "index", "text", "finish_reason", "error"]
    assert [(row[0], row[3]) for row in rows] == [("A", "0"), ("A", "1"), ("", ""), ("B", "0"), ("C", "0")]
    assert [row[4] for row in rows] == [x.get("text", "") for x in read_records()] and "line 2: not JSON" in rows[2][6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--table", "in.csv"], "is the job's input"),
        (["--table", "notes.csv"], "exists, and is not this job's"),
        (["--table", "out.xlsx"], "--table needs a .csv"),
        (["--table", "out.csv", "-o", "-"], "must be a file"),
        (["--table", "out.csv", "--template", "{colour}"], "template's columns, 'colour'"),
        (["--table", "out.csv", "--template", "Describe it"], "must name columns"),
    ],
)
def test_refusals_write_nothing(run, flags, message):
    for name in ("in.csv", "notes.csv"):
        Path(name).write_text(PRODUCTS, newline="")
    job = JOB[:2] if "--template" in flags else JOB
    assert message in " ".join(run(*job, *flags, status=2).split())
    assert {path.read_bytes() for path in Path().glob("*.csv")} == {PRODUCTS.encode()}
    assert not list(Path().glob("*.jsonl"))


def test_parquet_keeps_its_types(run):
    columns = {"Name": ["mug", "key"], "day": [datetime.date(2026, 1, 2), None], "max_tokens": [2.0, float("nan")]}
    columns |= {"price": [decimal.Decimal("4.50"), None], "controls": [[{"type": "ban", "phrases": ["a"]}], None]}
    pyarrow.parquet.write_table(source := pyarrow.table(columns), "in.parquet")
    run("batch", "in.parquet", "--template", "{name} {day:-}", "--ignore-eos", "--ordered", "--table", "out.parquet")
    written, results = pyarrow.parquet.read_table("out.parquet"), read_records("out.parquet.jsonl")
    assert [(x["prompt"], len(x["token_ids"])) for x in results] == [("mug 2026-01-02", 2), ("key ", 32)]
    assert written.drop(["text", "finish_reason", "max_tokens"]).to_pylist() == source.drop(["max_tokens"]).to_pylist()
    assert written["text"].to_pylist() == [x["text"] for x in results]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_read_across_any_block_boundary(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(parsers, "JSON_BLOCK", 7)
    items = [{"prompt": 'é "]}, ' * k, "seed": 1000 + k} for k in range(30)]
    (tmp_path / "in").write_text("\ufeff\n" + json.dumps([*items, "text"], indent=indent, ensure_ascii=False) + "\r\n")
    *rows, last = Source(tmp_path / "in").rows()
    assert [row.fields for row in rows] == items and (last.location, last.error.code) == ("row 31", "invalid_json")


def test_objects_fill_a_template_and_keep_their_types(run):
    Path("in.json").write_text(json.dumps([{"name": "mug", "size": 1, "tags": ["a"]}, {"name": "key", "size": 2.5}]))
    run("batch", "in.json", "--template", "{name}", "--choice", "yes", "--table", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == [
        {"name": "mug", "size": 1, "tags": '["a"]', "text": "yes", "finish_reason": "stop"},
        {"name": "key", "size": 2.5, "tags": None, "text": "yes", "finish_reason": "stop"},
    ]


def test_openai_batch_files_get_openai_responses_and_resume(run):
    def line(name, route, **body):
        return {
            "custom_id": name,
            "method": "POST",
            "url": f"/v1/{route}",
            "body": {"model": "theirs", "seed": 3, **body},
        }

    hello = [{"role": "user", "content": "Hello"}]
    rows = [
        line("chat", "chat/completions", messages=hello, n=2, max_completion_tokens=4, logprobs=True),
        line("open", "chat/completions", messages=hello, controls=[{"type": "constraint", "regex": "[0-9]{50}"}]),
        "{",
        line("scored", "completions", prompt="The lake", echo=True, logprobs=1, max_tokens=0),
        line("other", "embeddings", input="A"),
        line("chat", "completions", prompt="A"),
    ]
    write_rows(rows)
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--table", "out.csv"
    run(*job, "--limit", 3, status=1)
    first = read_records()
    run(*job, status=1)
    results = read_records()
    assert results[:3] == first
    assert [x["custom_id"] for x in results] == ["chat", "open", None, "scored", "other", "chat"]
    assert [x["response"]["status_code"] for x in results] == [200, 200, 400, 200, 400, 400]
    assert [bool(x["error"]) for x in results] == [False, False, True, False, True, True]
    chat, endless = (ChatCompletion.model_validate(x["response"]["body"]) for x in results[:2])
    expected = [x.text for x in tiny.engine().generate(messages=hello, n=2, max_tokens=4, seed=3, top_k=0)]
    assert [x.message.content for x in chat.choices] == expected and len(chat.choices[0].logprobs.content) == 4
    assert len(endless.choices[0].message.content) == 50 and len(read_table("out.csv")) == 1 + 7
    assert TextReply.construct(**results[3]["response"]["body"]).choices[0].logprobs.tokens == ["The", " lake"]
    write_rows([line("chat", "chat/completions", messages=hello), *rows[1:]])
    assert "has changed" in run(*job, status=2)


def test_a_table_and_the_summary_show_the_texts_that_were_cut_off(run):
    Path("in.csv").write_text("prompt,text,max_tokens\nA,x,1\nB,x,30\nC,x,2\n")
    message = run("batch", "in.csv", "--regex", "[0-9]{9}", "--table", "out.csv", stream="err")
    header, *rows = read_table("out.csv")
    assert [row[header.index("finish_reason")] for row in rows] == ["length", "stop", "length"]
    assert "max_tokens cut off 2 of the texts" in " ".join(message.split())
    assert [x.text for x in read_samples("out.csv", "").samples] == [row[header.index("text_2")] for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "name,material\nmug,\nkey,brass\nTotal, \n"),
        ("in.json", json.dumps([{"name": "mug", "material": x} for x in (None, "brass", float("nan"))])),
    ],
)
def test_a_template_names_the_column_of_an_empty_cell(run, name, content):
    Path(name).write_text(content)
    job = "batch", name, "-o", "out.jsonl", "--ordered", "--overwrite", "--max-tokens", 1, "--template"
    assert "2 failed" in run(*job, "Describe {name}, made of {material}.", status=1)
    assert ["'material' is empty" in x.get("error", {}).get("message", "") for x in read_records()] == [
        True,
        False,
        True,
    ]
    run(*job, "Made of {material:-clay}.")
    assert [x["prompt"] for x in read_records()] == ["Made of clay.", "Made of brass.", "Made of clay."]


def test_a_stored_job_that_ran_an_empty_cell_resumes(run, monkeypatch):
    Path("in.csv").write_text("name,material\nmug,\nkey,brass\n")
    tiny.head().save("head")
    job = "batch", "in.csv", "-o", "out.jsonl", "--ordered", "--max-tokens", 1, "--template", "{name} of {material}"
    job += "--head", "head", "--label", "positive", "--label", "negative"
    with monkeypatch.context() as patch:
        patch.setattr(PromptBuilder, "reject_empty_cells", lambda self, row: row)
        run(*job, "--limit", 1)
    run(*job)
    assert [x["id"] for x in read_records() if "text" in x] == ["0:positive", "0:negative", "1:positive", "1:negative"]


@pytest.mark.parametrize(("padding", "flags"), [(9000, []), (1, ["--table", "out.csv"])])
@pytest.mark.parametrize("new", ["B", "Longer"])
def test_an_input_that_is_rewritten_in_place_stops_the_job(run, monkeypatch, new, padding, flags):
    write_rows([{"prompt": "A", "metadata": "x" * padding}] * 60)
    append, rewritten = OutputFile.append, Path("in.jsonl").read_text().replace("A", new)

    def interfering_append(*args):
        Path("in.jsonl").write_text(rewritten)
        append(*args)

    monkeypatch.setattr(OutputFile, "append", interfering_append)
    message = run("batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 1, "--max-batch", 4, *flags, status=2)
    assert "in.jsonl: it was changed" in " ".join(message.split())
    assert {x["prompt"] for x in read_records()} == {"A"} and not Path("out.csv").exists()


def test_a_later_run_keeps_the_edits_to_a_table(run):
    write_rows([{"prompt": "A"}, {"prompt": "B"}])
    job = "batch", "in.jsonl", "--max-tokens", 1, "--table", "out.csv"
    run(*job, "--limit", 1)
    Path("out.csv").write_bytes(edited := Path("out.csv").read_bytes() + b"My note\r\n")
    assert "edited" in run(*job, status=2) and Path("out.csv").read_bytes() == edited
    Path("out.csv").rename("mine.csv")
    run(*job)
    assert len(read_table("out.csv")) == 3


def downgrade_to_version_1(output):
    job_file = Path(f"{output}.job.json")
    record = json.loads(job_file.read_text())
    del record["job"]["field_defaults"]
    job_file.write_text(json.dumps(record | {"format_version": 1}))
    Path(f"{output}.job.tables").unlink(missing_ok=True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("content", ["name,text\nmug,mine\n", "My notes\n"])
def test_a_resumed_job_keeps_a_file_that_it_never_wrote(run, version, content):
    write_rows([{"prompt": "A"}, {"prompt": "B"}])
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 1
    run(*job, "--limit", 1)
    if version == 1:
        downgrade_to_version_1("out.jsonl")
    Path("mine.csv").write_text(content)
    assert "is not this job's" in run(*job, "--table", "mine.csv", status=2) and Path("mine.csv").read_text() == content
    run(*job, "--table", "other.csv")
    assert len(read_table("other.csv")) == 3


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_a_job_of_version_1_replaces_its_own_table(run, name):
    """That version recorded no table, and wrote no `finish_reason`."""
    Path("in.csv").write_text('prompt;note\nA;"two\nlines"\nB;\nC;x\n')
    job = "batch", "in.csv", "-o", "out.jsonl", "--choice", "yes", "--table", name
    run(*job, "--limit", 2)
    downgrade_to_version_1("out.jsonl")
    separator = "\t" if name == "out.tsv" else ";"
    if name == "out.parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(name).drop(["finish_reason"]), name)
    else:
        write_csv(Path(name), [row[:-1] for row in read_table(name, separator)], separator)
    run(*job)
    assert [sample.text for sample in read_samples(name, "").samples] == ["yes"] * 3


def test_a_table_that_is_edited_while_the_job_runs_is_kept(run, monkeypatch):
    write_rows([{"prompt": "A"}, {"prompt": "B"}])
    job, append = ("batch", "in.jsonl", "--max-tokens", 1, "--table", "out.csv"), OutputFile.append
    run(*job, "--limit", 1)
    edited = Path("out.csv").read_bytes() + b"My note\r\n"
    monkeypatch.setattr(OutputFile, "append", lambda *args: [Path("out.csv").write_bytes(edited), append(*args)])
    assert "edited" in run(*job, status=2) and Path("out.csv").read_bytes() == edited


@pytest.mark.parametrize(
    ("version", "prompts"), [(1, ["A", "Well\nB\tC\nD\t12 inch", "E"]), (2, ["A", '"Well', "C", '12 inch"', "E"])]
)
def test_stray_quotes_join_a_tsvs_rows_only_in_a_job_of_version_1(run, version, prompts):
    Path("in.tsv").write_text('note\tprompt\n1\tA\n2\t"Well\nB\tC\nD\t12 inch"\n5\tE\n')
    job = "batch", "in.tsv", "-o", "out.jsonl", "--ordered", "--max-tokens", 1
    run(*job, "--limit", 1)
    if version == 1:
        downgrade_to_version_1("out.jsonl")
    for _ in range(2):
        run(*job)
        assert [(x["id"], x["prompt"]) for x in read_records()] == list(enumerate(prompts))
