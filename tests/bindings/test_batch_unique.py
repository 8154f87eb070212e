"""Tests of `batch --unique`, and of its search for near-duplicates."""

import csv
import random
from pathlib import Path

import pytest

from batches import read_records, write_rows
from tiltlm.batch.duplicates import TextSet

JOB = ("batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 8, "--min-tokens", 8, "--unique")


def similarity(first, second):
    ours, theirs = ({text[i : i + 5] for i in range(len(text) - 4)} for text in (first, second))
    return len(ours & theirs) / len(ours | theirs)


def test_near_duplicates_are_those_of_an_exhaustive_search():
    rng, texts, kept, missed = random.Random(0), TextSet(), [], 0
    words = ["".join(rng.choices("abcdefgh", k=5)) for _ in range(300)]
    originals = [rng.choices(words, k=30) for _ in range(10)]
    for _ in range(100):
        share = rng.random() * 0.3
        text = " ".join(rng.choice(words) if rng.random() < share else word for word in rng.choice(originals))
        is_duplicate = any(similarity(text, other) >= 0.7 for other in kept)
        if texts.add(text):
            kept.append(text)
            missed += is_duplicate
        else:
            assert is_duplicate
    assert missed <= 1 and 20 < len(kept) < 80


def test_case_and_punctuation_do_not_make_a_text_new():
    texts = TextSet()
    assert all(map(texts.add, ["Good mug!", "Bad mug!", "很好的杯子，我每天都用它喝茶。", "a", "?", "!", "\ud800"]))
    assert not any(map(texts.add, ["  good, MUG", "很好的杯子，我每天都用它喝茶呢", "A.", "?"]))


def test_twins_are_drawn_again_even_after_a_resume(run):
    write_rows([{"prompt": "The lake", "seed": 1, "n": 2}] * 4)
    run(*JOB, "--limit", 2)
    before = read_records()
    run(*JOB)
    records = read_records()
    assert records[:4] == before and len({x["text"] for x in records}) == 8
    assert sorted((x["id"], x["index"]) for x in records) == [(row, index) for row in range(4) for index in range(2)]
    assert "unique true, not null" in run(*JOB[:-1], status=2)


@pytest.mark.slow
def test_a_sample_that_stays_a_duplicate_is_marked(run):
    body = {"prompt": "The lake", "top_k": 1, "max_tokens": 8}
    write_rows([body, body, body | {"temperature": 0}])
    assert "2 texts near-duplicate" in run(*JOB, "--table", "out.csv", stream="err")
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines(keepends=True))
    assert [row["duplicate"] for row in rows] == ["false", "true", "true"]

    write_rows([{"custom_id": x, "method": "POST", "url": "/v1/completions", "body": body} for x in "ab"])
    run(*JOB, "--overwrite")
    assert [x["response"]["body"]["choices"][0].get("duplicate") for x in read_records()] == [None, True]
