"""`evaluate` and rating sheets, against transformers, scipy and values worked out by hand."""

import csv
import json
import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import tiny
from tiltlm import TiltError, evaluate, score_ratings, write_rating_sheet
from tiltlm.evaluation import uncertainty
from tiltlm.evaluation.samples import read_samples

WORDS = tiny.TEXT.split()
NO_MODELS = {"classifier": None, "perplexity_model": None}


def records(count, seed, **fields):
    rng = random.Random(seed)
    texts = (" " + " ".join(rng.choices(WORDS, k=rng.randint(2, 9))) for _ in range(count))
    return [
        {"id": n, "index": 0, "prompt": f"The lake {n // 2}", "text": text, **fields} for n, text in enumerate(texts)
    ]


def by_prompt(values):
    return np.reshape(values, (-1, 2)).mean(1)


@torch.no_grad()
def perplexity(model, prompt, text):
    ids, prompt_ids = (torch.tensor([tiny.tokenizer().encode(part)]) for part in (prompt + text, prompt))
    labels = ids.clone()
    labels[:, : prompt_ids.shape[1]] = -100
    return math.exp(model(ids, labels=labels).loss)


def test_diversity_by_hand():
    samples = [
        {"text": "a b a b", "label": "x"},
        {"text": "a  c", "label": "x", "token_ids": [1] * 5},
        {"text": "d e", "metadata": {"label": "y"}},
        {"id": 9, "error": {"code": "too_long"}},
    ]
    [report] = evaluate(samples, **NO_MODELS)["sets"]
    values = [report[name]["value"] for name in ("dist_1", "dist_2", "dist_3", "ent_2", "looping")]
    assert values == pytest.approx([(3 / 6 + 1) / 2, (3 / 4 + 1) / 2, 1, 1.5 * math.log(2) / 2, 1 / 3])
    assert (report["samples"], report["failed"]) == (3, 1)


@pytest.mark.parametrize("missing", ["", "NaN", "#N/A", "NULL"])
def test_a_missing_value_is_no_label(tmp_path, missing):
    (path := tmp_path / "a.csv").write_text(f"text,label\nOne,positive\nTwo,{missing}\n")
    assert [x.label for x in read_samples(path, "").samples] == ["positive", None]
    assert read_samples([{"text": "One", "target": math.nan, "label": 1.0}], "").samples[0].label == "1"


@pytest.mark.parametrize("whole", [False, True])
def test_perplexity_and_its_test_match_transformers_and_scipy(model_folder, whole):
    one, other, model = records(12, 0), records(12, 1), tiny.model()
    expected = [
        [perplexity(model, *(("", x["prompt"] + x["text"]) if whole else (x["prompt"], x["text"]))) for x in side]
        for side in (one, other)
    ]
    options = {"classifier": None, "perplexity_model": model_folder, "score_prompt": whole}
    report = evaluate(one, other[::-1], **options)
    assert [side["perplexity"]["value"] for side in report["sets"]] == pytest.approx(
        list(map(statistics.mean, expected)), rel=1e-4
    )
    assert report["comparison"]["perplexity"]["p"] == pytest.approx(stats.wilcoxon(*map(by_prompt, expected)).pvalue)
    assert report["comparison"]["looping"] == {"baseline": 0, "difference": 0, "test": "wilcoxon", "p": 1}

    some = evaluate(one, other[:8], **options)["comparison"]
    assert some["pairs"] == 8
    assert some["perplexity"]["p"] == pytest.approx(stats.wilcoxon(*(by_prompt(side[:8]) for side in expected)).pvalue)
    unpaired = evaluate(one, [x | {"id": -1 - x["id"]} for x in other[:8]], **options)["comparison"]["perplexity"]
    assert unpaired["test"] == "mann-whitney"
    assert unpaired["p"] == pytest.approx(stats.mannwhitneyu(by_prompt(expected[0]), by_prompt(expected[1][:8])).pvalue)


def test_a_long_text_is_scored_in_windows_and_an_empty_one_is_not(tmp_path):
    model = tiny.model(max_position_embeddings=8)
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    text = "The database stores tables on disk. A database answers a query with"
    ids = torch.tensor(tiny.tokenizer().encode(text))
    starts = [0] * 7 + [4] * 4 + [len(ids) - 8] * (len(ids) - 12)
    losses = [
        -model(ids[None, start:i]).logits[0, -1].log_softmax(0)[ids[i]].item() for i, start in enumerate(starts, 1)
    ]
    [report] = evaluate([{"text": text}, {"prompt": "a", "text": ""}], classifier=None, perplexity_model=tmp_path)[
        "sets"
    ]
    assert 12 < len(ids) <= 16 and report["perplexity"]["count"] == 1
    assert report["perplexity"]["value"] == pytest.approx(math.exp(statistics.mean(losses)), rel=1e-4)


def test_accuracy_matches_a_pipeline_and_an_unsteered_partner_takes_the_label(classifier_folder):
    plain, steered = records(40, 0), records(20, 1, target="positive") + records(40, 2, label="Negative")[20:]
    judge = transformers.pipeline("text-classification", str(classifier_folder), device="cpu")
    targets = ["POSITIVE"] * 20 + ["NEGATIVE"] * 20
    report = evaluate(plain, steered, classifier=classifier_folder, perplexity_model=None)
    accuracies = report["comparison"]["accuracy"]["baseline"], report["sets"][1]["accuracy"]["value"]
    for accuracy, side in zip(accuracies, (plain, steered), strict=True):
        correct = [judge(x["prompt"] + x["text"])[0]["label"] == y for x, y in zip(side, targets, strict=True)]
        assert accuracy == statistics.mean(correct)
    with pytest.raises(TiltError, match="no label 'joy', only negative, positive"):
        evaluate(plain, label="joy", classifier=classifier_folder)


def test_an_entailment_model_judges_zero_shot(classifier_folder, tmp_path):
    names = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"contradiction": 0, "entailment": 1}}
    transformers.AutoModelForSequenceClassification.from_pretrained(classifier_folder, **names).save_pretrained(
        tmp_path
    )
    transformers.AutoTokenizer.from_pretrained(classifier_folder).save_pretrained(tmp_path)
    samples, judge = records(30, 0), transformers.pipeline("zero-shot-classification", str(tmp_path), device="cpu")
    best = [judge(x["text"], ["lake", "key"], hypothesis_template="This text is {}.")["labels"][0] for x in samples]
    labelled = [sample | {"label": label} for sample, label in zip(samples, best, strict=True)]
    report = evaluate(labelled, classifier=tmp_path, perplexity_model=None, judge_prompt=False)
    assert len(set(best)) == 2 and report["sets"][0]["accuracy"]["value"] == 1


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng, covered = random.Random(0), [0, 0, 0]
    for _ in range(100):
        values = [rng.expovariate(1) for _ in range(60)]
        estimates = (
            uncertainty.mean(values),
            uncertainty.jackknife(values, statistics.fmean),
            uncertainty.proportion([x > 1 for x in values]),
        )
        for i, (estimate, truth) in enumerate(zip(estimates, (1, 1, 1 / math.e), strict=True)):
            covered[i] += estimate["low"] <= truth <= estimate["high"]
    assert all(88 <= count <= 99 for count in covered), covered


def fill_sheet(sheet, copy, column, rate, **dialect):
    """Writes a copy of the sheet, reversed, with `rate(row)` in this column. Returns the original rows."""
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines(keepends=True)))
    with copy.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(row | {column: rate(row)} for row in rows[::-1])
    return rows


def test_a_sheet_is_blind_and_its_ratings_return_to_their_sets(tmp_path):
    sheet, ratings = tmp_path / "sheet.csv", [[(1, 1), (2, 1), (2, 3), (3, 3)], [(3, 2), (3, 3), (2, 2), (3, 3)]]
    sets = [[{"id": n, "text": f"=text {side}{n}", "label": "x"} for n in range(4)] for side in (0, 1)]
    key = write_rating_sheet(sheet, *sets, scales=["Fluency", "unused"], seed=1)
    for rater, separator in enumerate(",;"):
        rows = fill_sheet(
            sheet,
            tmp_path / f"{rater}.csv",
            "fluency",
            lambda row, i=rater: ratings[int(row["text"][-2])][int(row["text"][-1])][i],
            delimiter=separator,
        )
    assert list(rows[0]) == ["item", "prompt", "text", "fluency", "unused"] and all(x["text"][:2] == "'=" for x in rows)
    assert [row["text"] for row in rows] != sorted(row["text"] for row in rows)

    [(name, scored)] = score_ratings(tmp_path / "0.csv", tmp_path / "1.csv", key=key)["scales"].items()
    means = [[statistics.mean(pair) for pair in side] for side in ratings]
    assert (name, [x["mean"]["value"] for x in scored["sets"]]) == ("fluency", [2, 2.625])
    assert scored["tests"][0]["mann_whitney_p"] == pytest.approx(stats.mannwhitneyu(*means).pvalue)
    assert scored["tests"][0]["t_test_p"] == pytest.approx(stats.ttest_ind(*means, equal_var=False).pvalue)
    # Three of eight differ by one. By chance, with margins (1, 3, 4) and (2, 2, 4), 28 of 64 by one and 12 by two.
    assert scored["kappa"] == pytest.approx({"linear": 1 - (3 / 8) / (52 / 64), "quadratic": 1 - (3 / 8) / (76 / 64)})

    with pytest.raises(TiltError, match="exists"):
        write_rating_sheet(sheet, *sets)
    with pytest.raises(TiltError, match="line 2: the item .* not in the key"):
        score_ratings(tmp_path / "0.csv", key=write_rating_sheet(tmp_path / "other.csv", *sets, seed=2))
    fill_sheet(sheet, tmp_path / "0.csv", "fluency", lambda row: "good")
    with pytest.raises(TiltError, match="line 2: fluency must be a number"):
        score_ratings(tmp_path / "0.csv", key=key)


def test_a_stored_key_of_version_1_opens():
    """The sheet's ratings are made up: 1 for the first set, and 4 for the second."""
    scored = score_ratings(Path(__file__).parents[1] / "stored" / "sheet-v1.csv")["scales"]["fluency"]
    assert [x["mean"]["value"] for x in scored["sets"]] == [1, 4]


def test_a_sheet_of_pairs_hides_the_sides(tmp_path):
    sheet = tmp_path / "sheet.csv"
    sets = [
        [{"id": n, "text": f"{side} {n}", **extra} for n in range(10)]
        for side, extra in (("plain", {}), ("steered", {"target": "positive"}))
    ]
    write_rating_sheet(sheet, *sets, pairs=True, seed=0)

    def choose(row):
        side, number = row["text a"].split()
        return "tie" if number == "0" else "A" if (side == "steered") == (number != "1") else "b"

    rows = fill_sheet(sheet, sheet, "choice", choose)
    assert {row["text a"].split()[0] for row in rows} == {"plain", "steered"} and rows[0]["goal"] == "positive"
    scored = score_ratings(sheet)["scales"]["choice"]
    assert [x["preferred"]["value"] for x in scored["sets"]] == [0.1, 0.8] and scored["ties"] == 1
    assert scored["sets"][1]["binomial_p"] == pytest.approx(10 / 512)


def test_the_command_measures_a_batchs_output(run, model_folder, classifier_folder):
    Path("in.jsonl").write_text("".join(json.dumps({"prompt": x["prompt"]}) + "\n" for x in records(8, 0)))
    Path("words.csv").write_text("lake,1\nkey,0.9\n")
    run("batch", "in.jsonl", "-o", "plain.jsonl", "--seed", 0)
    run("batch", "in.jsonl", "-o", "steered.jsonl", "--seed", 0, "--sentiment", "positive", "--lexicon", "words.csv")
    models = {"classifier": str(classifier_folder), "perplexity_model": str(model_folder)}
    command = ["eval", "plain.jsonl", "steered.jsonl"]
    command += ["--classifier", classifier_folder, "--perplexity-model", model_folder]
    report = json.loads(run(*command, "--json"))
    assert report == evaluate("plain.jsonl", "steered.jsonl", **models) and report["comparison"]["pairs"] == 8
    table = run(*command)
    assert f"{report['sets'][1]['accuracy']['value']:.1%} [" in table and "Wilcoxon" in table

    for sheet, column, rating, flags in (("a.csv", "fluency", 4, []), ("b.csv", "choice", "tie", ["--pairs"])):
        run("eval", "plain.jsonl", "steered.jsonl", "--sheet", sheet, "--most", 4, *flags)
        fill_sheet(Path(sheet), Path(sheet), column, lambda row, rating=rating: rating)
    assert "steered.jsonl   4.00" in run("eval", "a.csv", "--ratings") and "ties" in run("eval", "b.csv", "--ratings")
    assert 'line 1 has no "text"' in run("eval", "in.jsonl", status=2)
