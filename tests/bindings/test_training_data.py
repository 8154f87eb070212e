"""The texts and labels that `tiltlm head train` and `tiltlm vector train` pass to training."""

import json
from pathlib import Path

import pytest

from tiltlm import TiltError
from tiltlm.training import heads, vectors

WARM, COLD = ["Warm, kind staff", 'A "fine" day'], ["Cold, rude staff", "A bad day"]
QUOTED = {text: '"' + text.replace('"', '""') + '"' for text in WARM + COLD}


@pytest.fixture
def trained_on(run, monkeypatch):
    def command(kind, *arguments):
        seen = []

        def fit(engine, *data, **options):
            seen.extend(data)
            raise TiltError("seen")

        monkeypatch.setattr(*((heads, "train_head") if kind == "head" else (vectors, "train_vector")), fit)
        assert "seen" in run(kind, "train", *arguments, "-o", "out.safetensors", status=2)
        return seen

    return command


@pytest.mark.parametrize("flags", [[], ["--text-column", "text"]])
def test_a_file_of_one_label_gives_its_columns_texts(trained_on, flags):
    Path("a.csv").write_text("id,text\n" + "".join(f"{i},{QUOTED[text]}\n" for i, text in enumerate(WARM)))
    Path("b.json").write_text(json.dumps([{"id": i, "text": text} for i, text in enumerate(COLD)], indent=2))
    assert trained_on("vector", "toward=a.csv", "away=b.json", *flags) == [WARM, COLD]
    assert trained_on("head", "warm=a.csv", "cold=b.json", *flags) == [WARM + COLD, ["warm"] * 2 + ["cold"] * 2]


def test_toward_and_away_name_the_keys_or_columns_of_pairs(trained_on, run):
    pairs = list(zip(WARM, COLD, strict=True))
    Path("a.json").write_text(json.dumps([{"positive": x, "negative": y} for x, y in pairs], indent=2))
    Path("a.tsv").write_text("rude\tpolite\n" + "".join(f"{y}\t{x}\n" for x, y in pairs))
    assert trained_on("vector", "a.json", "--toward", "positive", "--away", "negative") == [WARM, COLD]
    assert trained_on("vector", "a.tsv", "--toward", "Polite", "--away", "rude") == [WARM, COLD]
    for name, column in (("a.json", "positive"), ("a.tsv", "polite")):
        message = " ".join(run("vector", "train", name, "-o", "out.safetensors", status=2).split())
        assert column in message and "with --toward and --away" in message


def test_toward_1_takes_every_spelling_of_1_and_no_missing_label(trained_on, run):
    rows = zip(WARM + COLD, ["1", "1.", "0", "0.0"], strict=True)
    Path("a.csv").write_text(table := "text,label\n" + "".join(f"{QUOTED[text]},{label}\n" for text, label in rows))
    assert trained_on("vector", "a.csv", "--toward", "1") == [WARM, COLD]
    assert trained_on("vector", "a.csv", "--toward", "1.0") == [WARM, COLD]
    Path("a.csv").write_text(table + "Lost,#N/A\n")
    assert "line 6 has no label" in run("vector", "train", "a.csv", "--toward", 1, "-o", "out.safetensors", status=2)
