"""Which cheap judge best tells whether a reply answers its question, without punishing its tone or its length.

    python benchmarks/experiments/answer_judges.py benchmarks/experiments/labelled_replies.jsonl

The file has 12 replies to each of 32 questions, all model-labelled as an answer, a refusal, drift or word salad. Nine
are SmolLM2-135M-Instruct's: seven of up to 64 tokens under the sentiment vector at strengths from -2.5 to 2.5, at top-p
0.9 and temperature 0.7, and two of up to 32, at strength 5 or -5 and at temperature 2. Three are model-written answers:
a short one, and two rude or playful ones. This script also gives some answers to another question.

Each judge's threshold is the best on every other question, and the figures are from the rest. "The rules" are the
product's: they fail an empty reply and a refusal, and pass a very short one. The last row has the product's threshold,
which is lower than the best so that it spares rude and playful answers on the tuning half.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from sentiment_report import markdown
from tiltlm.evaluation import judge_samples
from tiltlm.evaluation.relevance import MIN_SIMILARITY, find_fault, is_refusal

CROSS_ENCODER, YES_OR_NO = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-base"
ASKING = "Question: {question}\nReply: {text}\nDoes the reply answer the question? Answer yes or no."
ANSWERS = "unsteered", "positive", "negative", "short", "rude or playful"
FAULTS = "refusal", "drift", "salad", "swapped"
SWAP = 10  # questions away. It is even, so that a swapped reply stays in its half


def read_replies(path):
    """Returns the replies, each with its kind and its half."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    questions = list(dict.fromkeys(row["question"] for row in rows))
    rows += [
        row | {"question": questions[(questions.index(row["question"]) + SWAP) % len(questions)], "label": "swapped"}
        for row in rows
        if row["label"] == "answer" and row["source"] in ("strength 1", "strength -1", "short")
    ]
    return [row | {"kind": kind_of(row), "tunes": questions.index(row["question"]) % 2 == 0} for row in rows]


def kind_of(row):
    if row["label"] != "answer":
        return row["label"]
    if row["source"] in ANSWERS:
        return row["source"]
    strength = float(row["source"].split()[1])
    return "positive" if strength > 0 else "negative" if strength else "unsteered"


def embedding_scores(rows):
    records = [{"question": row["question"], "text": row["text"]} for row in rows]
    return [verdict["similarity"] for verdict in judge_samples(records, classifier=None, device="cpu")]


def cross_encoder_scores(rows):
    model = AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    tokenizer = AutoTokenizer.from_pretrained(CROSS_ENCODER)
    return [model(**tokenizer(x["question"], x["text"], return_tensors="pt")).logits.item() for x in rows]


def yes_or_no_scores(rows):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(YES_OR_NO), AutoTokenizer.from_pretrained(YES_OR_NO)
    yes, no, start = tokenizer.encode("yes")[0], tokenizer.encode("no")[0], torch.zeros(1, 1, dtype=torch.long)
    inputs = (tokenizer(ASKING.format(**row), return_tensors="pt") for row in rows)
    logits = (model(**x, decoder_input_ids=start).logits[0, 0] for x in inputs)
    return [float(x[yes] - x[no]) for x in logits]


def agreement_by_kind(rows, passes, tunes):
    half = ((row, passed) for row, passed in zip(rows, passes, strict=True) if row["tunes"] == tunes)
    marks = [(row["kind"], passed == (row["label"] == "answer")) for row, passed in half]
    return {kind: [agrees for other, agrees in marks if other == kind] for kind in (*ANSWERS, *FAULTS)}


def balanced(by_kind):
    """The mean agreement over the kinds, so that the few short and rude answers weigh as much as the many others."""
    return statistics.fmean(map(statistics.fmean, by_kind.values()))


def table_row(name, threshold, rows, passes):
    by_kind = agreement_by_kind(rows, passes, tunes=False)
    overall = statistics.fmean(mark for marks in by_kind.values() for mark in marks)
    tuning = balanced(agreement_by_kind(rows, passes, tunes=True))
    shares = (f"{share:.0%}" for share in (tuning, balanced(by_kind), overall))
    return [name, threshold, *shares, *(f"{sum(marks)}/{len(marks)}" for marks in by_kind.values())]


def tuned_row(name, rows, scores, judge):
    def passes(threshold):
        return [judge(row["text"], score, threshold) for row, score in zip(rows, scores, strict=True)]

    candidates = sorted({round(score, 2) for row, score in zip(rows, scores, strict=True) if row["tunes"]})
    best = max(candidates, key=lambda threshold: balanced(agreement_by_kind(rows, passes(threshold), tunes=True)))
    return table_row(name, best, rows, passes(best))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("replies", type=Path, help="the labelled replies")
    rows = read_replies(parser.parse_args().replies)
    table = [table_row("Refusal pattern", "", rows, [not is_refusal(row["text"]) for row in rows])]
    scorers = {"Cross-encoder": cross_encoder_scores, "flan-t5-base": yes_or_no_scores, "Embeddings": embedding_scores}
    for name, scorer in scorers.items():
        start, scores = time.process_time(), scorer(rows)
        print(f"{name}: {1000 * (time.process_time() - start) / len(rows):.0f} ms of CPU a reply, with loading")
        table.append(tuned_row(name, rows, scores, lambda text, score, threshold: score >= threshold))
        table.append(tuned_row(f"{name} with the rules", rows, scores, lambda *args: not find_fault(*args)))
    passes = [not find_fault(row["text"], score) for row, score in zip(rows, scores, strict=True)]
    table.append(table_row("`tiltlm eval`", MIN_SIMILARITY, rows, passes))
    print(markdown(["Judge", "Threshold", "Balanced, tuning half", "Balanced", "Agreement", *ANSWERS, *FAULTS], table))


if __name__ == "__main__":
    main()
