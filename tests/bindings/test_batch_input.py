"""Tests of reading a batch job's input, in the formats and encodings that people save."""

import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from batches import read_records, write_rows
from tiltlm import TiltError
from tiltlm.batch.reader import Source

CLEAN = """\
id,prompt,temperature,ignore_eos,controls,Topic
a,"The lake, ""calm""\",0.5,true,,x
b,"Café
road",,,"[{""type"": ""niwf""}]",
"""
FIELDS = [
    {"id": "a", "prompt": 'The lake, "calm"', "temperature": 0.5, "ignore_eos": True, "metadata": {"Topic": "x"}},
    {"id": "b", "prompt": "Café\nroad", "controls": [{"type": "niwf"}], "metadata": {"Topic": ""}},
]


def clean_csv_with(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def parse(folder, name, content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    rows = Source(folder / name, **options).rows()
    return [(row.line, row.error.code, row.error.field) if row.error else row.fields for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("A.CSV.gz", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("a.csv", clean_csv_with(";").replace("0.5", "0,5").replace("true", "TRUE")),
        ("a.csv", "sep=;\nPrompts for Monday;;\n\n" + clean_csv_with(";").replace("\nb", "\n;;;;;\n\nb")),
        ("a.csv", CLEAN.replace("id,prompt,temperature,ignore_eos", "ID, Prompt ,Temperature,Ignore EOS")),
        ("a.csv", CLEAN.replace("\nb", "\n\ufeff" + CLEAN.split("\n")[0] + "\nb")),
        ("a.tsv", clean_csv_with("\t")),
        ("a.txt", clean_csv_with("\t")),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, FIELDS))),
        ("rows", "\n" + "\n".join(map(json.dumps, FIELDS))),
    ],
)
def test_every_file_format_gives_the_same_rows(tmp_path, name, content):
    assert parse(tmp_path, name, content) == FIELDS


TEXTS = st.text(st.sampled_from('a ,;"\t\n\\{é'), min_size=1, max_size=8).map(lambda text: "x" + text)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_csv_writer_output_is_read_back(tmp_path, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("note", "prompt"), *rows])
    expected = [{"prompt": prompt, "metadata": {"note": note}} for note, prompt in rows]
    assert parse(tmp_path, "a.csv", text.getvalue(), trust_quotes=True) == expected
    # A TSV's record whose every line has a tab cannot be told from rows with stray quotes.
    records = [f"{note}\t{prompt}" for note, prompt in rows if separator == "\t" and "\n" in note + prompt]
    if not any(all("\t" in line for line in f'"{prompt}"'.split("\n") if line.strip()) for prompt in records):
        assert parse(tmp_path, "a.csv", text.getvalue()) == expected


def test_plain_text_gives_one_prompt_per_line(tmp_path):
    prompts = ['"Well," she said', "a, b; c\td ", "{braces}", "[a] b"]
    assert parse(tmp_path, "a.txt", "\ufeff" + "\r\n\r\n".join(prompts)) == [{"prompt": prompt} for prompt in prompts]
    assert parse(tmp_path, "a.csv", "prompt\nA", format="lines") == [{"prompt": "prompt"}, {"prompt": "A"}]
    assert parse(tmp_path, "a.csv", "Text,prompt\nA,B", prompt_column="text") == [
        {"prompt": "A", "metadata": {"prompt": "B"}}
    ]
    assert parse(tmp_path, "a.tsv", 'id\tprompt\n1\t"Well," she said\n')[0]["prompt"] == '"Well," she said'


def test_a_bad_table_row_does_not_affect_the_others(tmp_path):
    lines = [b"prompt,n", b'"open,1', b"A,1", b"B,1,extra", b"caf\xe9,1", b'C,"1,000"', b'"D",2']
    assert parse(tmp_path, "a.csv", b"\n".join(lines)) == [
        (2, "invalid_row", None),
        {"prompt": "A", "n": 1},
        (4, "invalid_row", None),
        (5, "invalid_row", None),
        (6, "invalid_request", "n"),
        {"prompt": "D", "n": 2},
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text\nA", "no column is named 'prompt'.*--prompt-column"),
        ("a.csv", "prompt,Prompt\nA,B", "line 1 has more than one column"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("a.json", json.dumps(FIELDS, indent=1)[:-1], "JSON array is broken after row"),
        ("a.json", '[{"prompt": "A"}, {"prompt": A}]', "row 2 is not JSON"),
        ("a.parquet", "prompt\nA", "no whole Parquet file"),
        ("a.txt", "Monday\nid,prompt\n1,A", "line 2 looks like a header.*--format"),
        ("a.txt", 'Monday\n{"prompt": "A"}', "line 2 looks like.*--format"),
    ],
)
def test_an_unreadable_file_error_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(TiltError, match=cause):
        parse(tmp_path, name, content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "tail"), [("a.jsonl", "", '{"prompt": "A"}'), ("a.csv", "prompt\n", "A"), ("a.txt", "", "A")]
)
def test_a_line_of_100_mb_is_never_held_in_memory(tmp_path, name, head, tail):
    (tmp_path / name).write_text(head + "x" * 100_000_000 + "\n" + tail)
    tracemalloc.start()
    first, second = Source(tmp_path / name).rows()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.error.code, second.fields) == ("too_long", {"prompt": "A"}) and peak < 30e6


def run_batch(run, rows, *flags, status=0):
    write_rows(rows)
    run("batch", "in.jsonl", "-o", "out.jsonl", "--overwrite", "--seed", 1, "--ignore-eos", *flags, status=status)
    return {(record["id"], record.get("index")): record for record in read_records()}


def test_rows_override_flags_and_keep_their_text_in_any_order(run):
    rows = [{"id": "a", "prompt": "The", "metadata": [1]}, {"id": "b", "prompt": "The", "n": 2.0, "controls": []}]
    flags = ("--logit-bias", "5=99", "--max-tokens", 3)
    by_key = run_batch(run, rows, *flags)
    assert by_key["a", 0]["token_ids"] == [5] * 3 != by_key["b", 1]["token_ids"]
    assert by_key["a", 0]["metadata"] == [1]
    assert len(by_key) == 3 and by_key["a", 0]["seed"] != by_key["b", 0]["seed"]
    assert run_batch(run, rows[::-1], *flags) == by_key
    [same] = tiny.engine().generate("The", seed=by_key["b", 0]["seed"], max_tokens=3, ignore_eos=True)
    assert by_key["b", 0] == same.to_dict() | {"id": "b"}


def test_bad_rows_become_error_records_that_a_dry_run_predicts(run, capsys):
    bad = ["{", "[1]", {"prompt": "A", "top": 1}, {"prompt": "A", "max_tokens": 5000}, {"id": 0, "prompt": "A"}]
    by_key = run_batch(run, [{"prompt": "A"}, *bad, {"prompt": "B"}], status=1)
    errors = [by_key[row, None]["error"] for row in (1, 2, 3, 4, 0)]
    assert [(error["code"], error["field"], error["message"][:6]) for error in errors] == [
        ("invalid_json", None, "line 2"),
        ("invalid_json", None, "line 3"),
        ("invalid_request", "top", "line 4"),
        ("too_long", "max_tokens", "line 5"),
        ("invalid_request", "id", "line 6"),
    ]
    assert by_key[0, 0]["text"] and by_key[6, 0]["prompt"] == "B"
    printed = run("batch", "in.jsonl", "--dry-run", "-o", "other.jsonl", status=1, stream="out")
    assert [json.loads(line)["error"] for line in printed.splitlines()] == errors and not list(Path().glob("*other*"))
    assert run("batch", "in.jsonl", "--dry-run", "--limit", 1) == ""


def test_an_empty_input_does_not_overwrite_the_output(run):
    by_key = run_batch(run, [{"prompt": "A"}])
    Path("in.csv").write_text("prompt\n\n")
    assert "no rows" in run("batch", "in.csv", "-o", "out.jsonl", "--overwrite", status=2)
    assert read_records() == list(by_key.values())


def test_a_truncated_input_keeps_the_rows_before_the_cut(run):
    write_rows({"prompt": "A", "max_tokens": 1, "metadata": str(hash(k / 7)) * 50} for k in range(300))
    Path("in.jsonl.gz").write_bytes(gzip.compress(Path("in.jsonl").read_bytes())[:-200])
    assert "stopped early: in.jsonl.gz" in run("batch", "in.jsonl.gz", "-o", "out.jsonl", status=2)
    assert 200 < len(read_records()) < 300


@pytest.mark.slow
def test_a_slow_pipe_gets_each_result_at_once(model_folder):
    command = [sys.executable, "-m", "tiltlm", "batch", "-", "-o", "-", "--ordered", "--model", model_folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(
            b'{"prompt": "A", "max_tokens": 40, "ignore_eos": true}\n{"prompt": "B", "max_tokens": 1}\n'
        )
        assert [json.loads(process.stdout.readline())["prompt"] for _ in range(2)] == ["A", "B"]
        process.stdin.close()
        assert process.wait(60) == 0


def test_a_dry_run_prints_plain_records_for_openais_files_and_ignores_the_outputs(run):
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "A"}}
    write_rows([line, line | {"custom_id": "b", "body": {"prompt": "A", "max_tokens": 5000}}])
    before = set(Path().iterdir())
    printed = json.loads(run("batch", "in.jsonl", "--dry-run", "--table", "out.csv", "--ray", status=1, stream="out"))
    assert (printed["id"], printed["error"]["field"]) == ("b", "max_tokens") and set(Path().iterdir()) == before
