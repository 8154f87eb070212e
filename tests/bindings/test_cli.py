"""Tests of the `generate`, `corpus` and `batch` commands, and of their usage errors."""

import json
from pathlib import Path

import pytest

import batches
import tiny
from tiltlm import PPMI, Corpus

ROOT = Path(__file__).parents[2]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_built_index_steers_as_in_python(run):
    run("corpus", "build", "notes.txt", "-o", "index")
    flags = ["--ppmi", "index", "--context", "database", "--strength", 9, "--seed", 3, "-n", 2, "--compare", "--json"]
    printed = parse_json_lines(run("generate", "The lake", *flags))
    control, engine = PPMI(Corpus.load("index"), "database", strength=9), tiny.engine()
    steered, plain = (engine.generate("The lake", controls=controls, seed=3, n=2) for controls in ([control], []))
    assert [record.pop("unsteered") for record in printed] == [completion.to_dict() for completion in plain]
    assert printed == [completion.to_dict() for completion in steered] and steered != plain


def test_corpus_top_shows_forms_and_tokens(run):
    listed = run("corpus", "top", "notes.txt", "cryptography", "--min-count", 2)
    assert "cryptographer (1), cryptographic (1), cryptography (1)" in listed
    assert listed.splitlines()[3].split()[:2] == ["1.39", "2"] and "' secret'" in listed  # log(2 * 12 / (3 * 2))


def test_terminal_escape_codes_in_text_are_escaped(run):
    out = run("generate", "[red]\x1b[2J", "--niwf-corpus", "notes.txt", "--compare")
    assert "\x1b" not in out and out.startswith("unsteered  [red]\\x1b[2J") and "\nsteered    [red]" in out


def test_chat_goes_through_the_template(run):
    assert parse_json_lines(run("generate", "Hi", "--chat", "--json"))[0]["prompt"] == "user: Hi<end>assistant:"


def test_the_documented_plugin(run):
    plugin = ROOT / "examples" / "my_controls.py"
    assert plugin.read_text() in (ROOT / "docs" / "own-controls.md").read_text()
    controls = ['{"type": "initial", "letter": "L", "strength": 60}', '{"type": "wrap_up", "rate": 40}']
    flags = ["--plugin", plugin, "--control", controls[0], "--control", controls[1], "--max-tokens", 6, "--json"]
    token_ids = parse_json_lines(run("generate", "A", *flags))[0]["token_ids"]
    words = [tiny.tokenizer().decode([token])[:2] for token in token_ids]
    assert words == [" l", " l", "."] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "A", "--bogus"], "--bogus"),
        (["generate", "A", "--temperature", "nan"], "temperature"),
        (["generate", "A", "--model", "."], "cannot load"),
        (["generate", "A", "--ppmi", "notes.txt"], "--context"),
        (["generate", "A", "--ppmi", "prompt", "--context", "zebra"], "zebra"),
        (["generate", "A", "--logit-bias", "99999=1"], "99999"),
        (["generate", "A", "--control", "{"], "not JSON"),
        (["generate", "A", "--plugin", "absent"], "absent"),
        (["batch", "absent.jsonl", "-o", "out"], "absent.jsonl"),
        (["batch", "notes.txt", "-o", "notes.txt", "--overwrite"], "is the input"),
        (["batch", "notes.txt", "-o", "out", "--top-p", "7"], "top_p"),
        (["batch", "notes.txt", "-o", "out", "--ppmi", "notes.txt", "--context", "zebra"], "zebra"),
        (["corpus", "build", "notes.txt", "-o", "notes.txt"], "not an index"),
        (["corpus", "build", "absent.txt", "-o", "index"], "absent.txt"),
    ],
)
def test_a_usage_error_prints_one_line(run, arguments, cause):
    [line] = (line for line in run(*arguments, status=2).splitlines() if not line.startswith("counting"))
    assert cause in line and Path("notes.txt").read_text() == tiny.TEXT


@pytest.mark.parametrize(("flags", "hits"), [([], [0, 32]), (["--no-prefix-cache"], [0, 0])])
def test_a_batch_reports_its_cache_hits(run, flags, hits):
    batches.write_rows([{"prompt": tiny.random_prompt(40)}] * 2)
    run("batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--cache-salt", "mine", *flags)
    assert [record["cached_tokens"] for record in batches.read_records()] == hits
