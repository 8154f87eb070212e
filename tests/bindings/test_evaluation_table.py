"""`tiltlm eval` on several files: its tables, its intervals, and batches toward several labels."""

import csv
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import wordfreq
from scipy import stats

import tiny
from batches import read_records, write_rows
from tiltlm import corpus_from_texts, evaluate
from tiltlm.evaluation import uncertainty

NO_MODELS = {"classifier": None, "perplexity_model": None}
NAMES = "plain.jsonl", "a_b|c.jsonl", "=d&e.jsonl", "f.jsonl"


def samples(seed, **fields):
    """Returns three samples for each of nine prompts."""
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(["lake", "key", "cipher", "the"], [1 + seed, 2, 1, 2], k=8)) for _ in range(27))
    return [{"id": n // 3, "index": n % 3, "prompt": f"P{n // 3}", "text": x, **fields} for n, x in enumerate(texts)]


def test_one_command_gives_four_files_and_scipys_tests_and_intervals(run):
    sets = [samples(seed) for seed in range(4)]
    for name, sample_set in zip(NAMES, sets, strict=True):
        write_rows(sample_set, name)
    Path("bag.txt").write_text("Lake\n")
    command = "eval", *NAMES, "--perplexity-model", "none", "--bag", "bag.txt", "--format"
    rows = list(csv.DictReader(run(*command, "csv").splitlines()))
    assert [row["file"] for row in rows] == [NAMES[0], NAMES[1], "'" + NAMES[2], NAMES[3]]
    fractions = [np.reshape([x["text"].count("lake") / 8 for x in side], (9, 3)).mean(1) for side in sets]
    for row, side in zip(rows, fractions, strict=True):
        interval = stats.bootstrap([side], np.mean, n_resamples=2000, method="percentile", rng=0).confidence_interval
        assert [float(row[f"on_topic{end}"]) for end in ("", "_low", "_high")] == pytest.approx(
            [side.mean(), *interval]
        )
        if side is not fractions[0]:
            assert float(row["on_topic_p"]) == pytest.approx(stats.wilcoxon(fractions[0], side).pvalue)
            assert row["pairs"] == "27"
    markdown, latex, text = (run(*command, style) for style in ("markdown", "latex", "text"))
    assert "\n| a\\_b\\|c.jsonl | 27 |" in markdown and "\n=d\\&e.jsonl & 27 &" in latex
    assert all("by construction" in table for table in (markdown, latex, text))


def test_a_files_metrics_do_not_depend_on_the_other_files(classifier_folder):
    options = {"classifier": classifier_folder, "perplexity_model": None, "by_label": True}
    both = samples(1, label="positive")[:12] + samples(1, label="negative")[12:]
    sets = [samples(0), both, samples(2, label="negative")[:9]]
    alone = [evaluate(x, **options)["sets"][0] for x in sets]
    for order in ((0, 1, 2), (2, 0), (1, 2, 0)):
        for i, report in zip(order, evaluate(*(sets[x] for x in order), **options)["sets"], strict=True):
            assert report | {"name": ""} == alone[i] | {"name": ""}
    assert {label: x["samples"] for label, x in alone[1]["labels"].items()} == {"negative": 15, "positive": 12}


def test_an_interval_covers_the_truth_though_a_prompts_samples_are_alike():
    rng = np.random.default_rng(0)
    sets = rng.normal(size=(100, 30, 1)) + rng.normal(0, 0.2, (100, 30, 10))
    estimates = [uncertainty.grouped_mean(x.tolist(), False) for x in sets]
    assert 88 <= sum(x["low"] <= 0 <= x["high"] for x in estimates) <= 99


def test_rarity_and_the_share_on_a_corpus_topic_by_hand():
    corpus = corpus_from_texts(["Security needs the cipher."] * 3 + ["We saw the lake."] * 9, tiny.tokenizer())
    [found] = evaluate([{"text": "The cipher, and the Lake"}], corpus=corpus, context="security", **NO_MODELS)["sets"]
    rarity = -sum(math.log10(wordfreq.word_frequency(word, "en")) for word in ("cipher", "lake")) / 2
    assert (found["rarity"]["value"], found["on_topic"]["value"]) == (pytest.approx(rarity, abs=0.01), 0.2)


def test_a_batch_runs_each_prompt_toward_each_label_and_resumes(run):
    write_rows([{"prompt": "The"}, {"id": "b", "prompt": "A lake"}])
    Path("words.csv").write_text("lake,1\nkey,-1\n")
    command = "batch", "in.jsonl", "--seed", 0, "--lexicon", "words.csv", "--strength", 20, "--max-tokens", 12
    both = "--sentiment", "positive", "--sentiment", "negative"
    run(*command, "-o", "out.jsonl", *both, "--limit", 1)
    run(*command, "-o", "out.jsonl", *both)
    expected = {}
    for label in ("positive", "negative"):
        run(*command, "-o", f"{label}.jsonl", "--sentiment", label)
        expected |= {f"{x['id']}:{label}": (x["text"], x["target"]) for x in read_records(f"{label}.jsonl")}
    assert {x["id"]: (x["text"], x["target"]) for x in read_records()} == expected and len(read_records()) == 4
    run(*command, "-o", "out.jsonl", "--sentiment", "positive", status=2)
    run("batch", "in.jsonl", "-o", "plain.jsonl", "--seed", 0)
    report = run("eval", "plain.jsonl", "out.jsonl", "--classifier", "none", "--perplexity-model", "none", "--json")
    assert json.loads(report)["comparison"]["pairs"] == 4


@pytest.mark.parametrize(
    "flags", [["--seed", "1", "--seed=2"], ["-n2", "-n", "3"], ["--sentiment", "a", "--sentiment", "b"]]
)
def test_a_flag_of_one_value_refuses_a_second_that_differs(run, flags):
    assert "takes one value" in run("generate", "The", *flags, status=2)
    assert run("generate", "The", "--seed", 1, "--seed=1", "--stop", "x", "--stop", "y")
