"""Tests of the flags that steer toward an attribute, and of the `head` commands."""

import json
import re
from pathlib import Path

import pytest
import transformers

import tiny
from tiltlm import PPLM, Head, Lookahead, Valence
from tiltlm.training.synthetic_data import OPENINGS, sample_texts
from tiltlm.word_lists import read_words

LINES = [line for line in re.split(r"[.\n]", tiny.TEXT) if line.strip()]


def test_flags_steer_as_python_does(run):
    tiny.head().save("head")
    Path("bag.txt").write_text("\ufefflake\r\n\r\ncipher;key\r\n")
    flags = "--head head --sentiment Negative --method pplm-dt --bag bag.txt --word road --step-size 0.3 --iterations 2"
    record = json.loads(run("generate", "The lake", *flags.split(), "--seed", 1, "--trace", "--compare", "--json"))
    words = ["road", "lake", "cipher", "key"]
    control = PPLM(head="head", label="negative", words=words, threshold="dynamic", step_size=0.3, iterations=2)
    [steered] = tiny.engine().generate("The lake", controls=[control], seed=1, trace=True)
    [plain] = tiny.engine().generate("The lake", seed=1, top_k=10, add_bos=True)
    assert record == steered.to_dict() | {"unsteered": plain.to_dict()}
    assert record["target"] == "negative" and len(record["trace"]) == len(record["token_ids"])


def test_changed_words_are_marked(run, monkeypatch):
    flags = ["generate", "The", "--word", "lake", "--step-size", 2, "--seed", 0, "--max-tokens", 4, "--trace"]
    record = json.loads(run(*flags, "--json"))
    changed = [tiny.tokenizer().decode([x["steered_id"]]).strip() for x in record["trace"] if x["winner"] == "steered"]
    marked = re.findall(r"\[(.+?)\]", run(*flags))
    assert "lake" in changed and any("lake" in word for word in marked) and len(marked) <= len(changed)
    assert "[lake" not in run(*flags[:-1])
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;4mlake" in run(*flags)


def test_a_batch_takes_pplm_from_flags_and_rows(run):
    tiny.head().save("head")
    control = {"type": "pplm", "head": "head", "label": "joy"}
    Path("in.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n" + json.dumps({"prompt": "b", "controls": [control]}))
    flags = ["batch", "in.jsonl", "-o", "out.jsonl", "--head", "head", "--method", "pplm-ft", "--max-tokens", 2]
    assert "negative, positive" in run(*flags, "--label", "joy", status=2) and not Path("out.jsonl").exists()
    run(*flags, "--label", 1, status=1)
    by_id = {record["id"]: record for record in map(json.loads, Path("out.jsonl").read_text().splitlines())}
    assert (by_id[0]["label"], by_id[1]["error"]["field"]) == ("positive", "label")


def test_training_reads_several_files_and_renames_labels(run):
    Path("a.csv").write_text("stars,body\n" + "".join(f"{1 + n % 2},{line}\n" for n, line in enumerate(LINES)))
    Path("more.txt").write_text("The road\nA key\n")
    Path("test.csv").write_text("body,stars\nA table,1\nA disk,2\nAn index,2\n")
    flags = "--text-column body --label-column stars --rename 1=low --rename 2=high --test test.csv -o head --json"
    report = json.loads(run("head", "train", "a.csv", "High=more.txt", *flags.split()))
    assert (report["labels"], report["examples"], report["held_out"]) == (["high", "low"], len(LINES) + 2, 3)
    assert [sum(row) for row in report["confusion"]] == [2, 1]
    assert f"held-out accuracy: {report['accuracy']:.1%} of 3" in run("head", "show", "head")
    assert (
        json.loads(run("generate", "a", "--head", "head", "--label", "low", "--max-tokens", 1, "--json"))["label"]
        == "low"
    )


def test_a_classifier_labels_the_models_own_samples(run, classifier_folder):
    flags = ["--classifier", classifier_folder, "--samples", 60, "--max-tokens", 6, "--held-out", 0.9, "-o", "head"]
    run("head", "train", *flags)
    head, texts = Head.load("head"), sample_texts(tiny.engine(), OPENINGS, 60, 6, 0, lambda count: None)
    verdicts = transformers.pipeline("text-classification", str(classifier_folder), device="cpu")(texts)
    counts = [sum(verdict["label"] == label for verdict in verdicts) for label in ("NEGATIVE", "POSITIVE")]
    assert head.labels == ("negative", "positive") and head.training["labelled_by"] == str(classifier_folder)
    assert [sum(row) for row in head.training["confusion"]] == [round(0.9 * count) for count in counts]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate a --sentiment positive --method pplm", "tiltlm head train --classifier"),
        ("generate a --sentiment glad", "positive or negative"),
        ("generate a --word lake --method magic", "pplm-dt"),
        ("generate a --word lake --method valence", "--word does not apply"),
        ("generate a --word lake --strength 2", "--strength"),
        ("generate a --iterations 3", "--iterations needs"),
        ("generate a --bag absent.txt", "absent.txt"),
        ("generate a --word lake --method pplm-ft", "needs a target"),
        ("head train -o head", "either"),
        ("head train a=notes.txt -o head", "from 2 to"),
        ("head train a=notes.txt b=notes.txt -o notes.txt", "is not a head"),
        ("head train a=notes.txt b=notes.txt --rename c=d -o head", "--rename"),
        ("head train --classifier MODEL -o head", "not a text classifier"),
        ("head show notes.txt", "not a readable head"),
    ],
)
def test_a_usage_error_prints_one_line(run, model_folder, arguments, message):
    printed = run(*arguments.replace("MODEL", str(model_folder)).split(), status=2).splitlines()
    assert message in printed[-1] and printed[-1].startswith("error:") and not Path("head").exists()


def test_with_no_method_the_flags_and_the_model_choose_one(run):
    tiny.head().save("head")
    Path("words.csv").write_text("lake,1\nkey,0.9\n")
    for flags, control in [
        ("--head head --sentiment positive --strength 3", Lookahead(head="head", label="positive", strength=3)),
        ("--sentiment negative --lexicon words.csv --no-once", Valence("negative", lexicon="words.csv", once=False)),
        ("--head head --label 0 --iterations 1", PPLM(head="head", label=0, iterations=1)),
        ("--sentiment positive --target positive --strength 30", Valence("positive", strength=30)),
    ]:
        [expected] = tiny.engine().generate("The", controls=[control], seed=0, max_tokens=8, logprobs=3)
        record = json.loads(
            run("generate", "The", *flags.split(), "--seed", 0, "--max-tokens", 8, "--logprobs", 3, "--json")
        )
        assert record == json.loads(json.dumps(expected.to_dict()))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("bag.txt", "\ufeffkey\r\n\r\nlake\r\n", ["key", "lake"]),
        ("bag.txt", "My own words\n\nWord\nkey\nlake", ["key", "lake"]),
        ("bag.csv", "Topic;;\n;;\nrank;TERM;note\n1;key;x\n;;\n2;lake;", ["key", "lake"]),
        ("bag.txt", "word, key\nlake", ["word", "key", "lake"]),
        ("bag.txt", "key\nword\nlake", ["key", "word", "lake"]),
    ],
)
def test_a_bag_of_words_is_read_from_any_file_layout(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content.encode())
    assert read_words(tmp_path / name) == words
