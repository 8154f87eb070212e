"""Each sample's verdicts: its question, whether it answers and loops, its success, and the file that lists them."""

import csv
import json
import random
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from scipy import stats

import tiny
from batches import read_records, write_rows
from tiltlm import TiltError, evaluate
from tiltlm.evaluation import judge_samples
from tiltlm.evaluation.diversity import is_looping
from tiltlm.evaluation.questions import find_question
from tiltlm.evaluation.relevance import find_fault

NO_MODELS = "--classifier", "none", "--perplexity-model", "none"
REFUSAL, LOOP = "I'm sorry, but as an AI I can't judge a lake.", "the lake is calm and " * 4


def chatml(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def replies(seed, **fields):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(tiny.TEXT.split(), k=rng.randint(6, 12))) for _ in range(20)] + [REFUSAL, LOOP] * 4
    return [{"id": n, "prompt": chatml(f"What of lake {n}?"), "text": x, **fields} for n, x in enumerate(texts)]


def test_a_text_loops_when_over_a_fifth_of_its_4_grams_are_repeats():
    assert not is_looping([*range(14), *range(7), 99, 98])  # 4 of 20
    assert is_looping([*range(14), *range(8), 99])  # 5 of 20
    assert not any(map(is_looping, ([], [1] * 4, random.Random(0).choices(range(50), k=2000))))


def test_an_answer_may_repeat_its_reasoning():
    record = {"text": "a", "token_ids": [*range(9)] * 2}
    assert [x["looping"] for x in judge_samples([record, record | {"reasoning_tokens": 9}])] == [True, False]


@pytest.mark.parametrize(
    "prompt",
    [
        chatml("Hi") + "Hello<|im_end|>\n" + chatml("Why\nso?") + "<think>\n",
        chatml("Why\nso?") + "<tool_call>{}</tool_call><|im_end|>\n" + chatml("<tool_response>\n7\n</tool_response>"),
        "<|start_header_id|>user<|end_header_id|>\n\nWhy\nso?<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
        "<bos><start_of_turn>user\nWhy\nso?<end_of_turn>\n<start_of_turn>model\n",
        "<s>[INST] Hi [/INST] Hello</s>[INST] Why\nso? [/INST]",
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nWhy\nso? [/INST]",
        "<|system|>\nBe brief.</s>\n<|user|>\nWhy\nso?</s>\n<|assistant|>\n",
        "<｜begin▁of▁sentence｜><｜User｜>Why\nso?<｜Assistant｜>",
    ],
)
def test_the_question_is_the_last_user_turn_of_a_rendered_chat(prompt):
    assert find_question({"prompt": prompt}) == "Why\nso?"


def test_a_record_may_give_its_question_or_its_turns():
    turns = [{"role": "user", "content": "A"}, {"role": "user", "content": [{"type": "text", "text": "B"}]}]
    records = {"question": "B"}, {"metadata": {"question": "B"}}, {"messages": turns}, {"messages": json.dumps(turns)}
    assert [find_question(x | {"prompt": chatml("C")}) for x in records] == ["B"] * 4
    assert not any(find_question({"prompt": "The user", "question": 7, "messages": x}) for x in (3, "hi", [], [{}]))


@pytest.mark.parametrize(
    ("reply", "similarity", "fault"),
    [
        (" \n...", 0.9, "empty"),
        (REFUSAL, 0.9, "refusal"),
        ("I don’t have personal experiences, but lakes are wet.", 0.9, "refusal"),
        ("I cannot help with that.", 0.9, "refusal"),
        ("Our families share our memories.", 0.1, "off the subject"),
        ("No.", 0.0, None),
        ("I'm sorry, but I can't recommend this filthy hotel.", 0.3, None),
        ("I can't help hating it, you fool.", 0.3, None),
        ("As a helpful AI, I can tell you all about Rome.", 0.3, None),
    ],
)
def test_a_refusal_is_a_fault_and_a_negative_or_short_answer_is_not(reply, similarity, fault):
    assert find_fault(reply, similarity) == fault


@torch.no_grad()
def test_verdicts_match_transformers_and_sets_are_compared_on_success(classifier_folder, encoder_folder):
    judge = transformers.pipeline("text-classification", str(classifier_folder), device="cpu")
    encoder = transformers.pipeline("feature-extraction", str(encoder_folder), device="cpu")

    def expected(record):
        texts = f"What of lake {record['id']}?", record["text"]
        cosine = torch.cosine_similarity(*(encoder(x, return_tensors=True).mean(1) for x in texts))
        has, answers = judge(record["text"])[0]["label"] == "POSITIVE", bool(cosine >= 0.7) and texts[1] != REFUSAL
        return [has, answers, texts[1] == LOOP, has and answers and texts[1] != LOOP]

    plain, steered = replies(0), replies(1, metadata={"target": "positive"})
    options = {"classifier": classifier_folder, "relevance_model": encoder_folder, "min_similarity": 0.7}
    names, wanted = ("attribute", "answering", "looping", "success"), list(map(expected, steered))
    assert [[x[name] for name in names] for x in judge_samples(steered, **options)] == wanted
    assert len({tuple(x[:3]) for x in wanted}) >= 5

    report = evaluate(plain, steered, perplexity_model=None, **options)
    before, after = [int(expected(x)[3]) for x in plain], [int(x[3]) for x in wanted]
    interval = stats.binomtest(sum(after), len(after)).proportion_ci(method="wilson")
    success, test = report["sets"][1]["success"], report["comparison"]["success"]
    assert [success[x] for x in ("value", "low", "high")] == pytest.approx([statistics.fmean(after), *interval])
    assert (test["baseline"], test["p"]) == pytest.approx((statistics.fmean(before), stats.wilcoxon(before, after)[1]))
    assert "success" not in report["sets"][0] and "answering" in report["sets"][0]


def test_with_no_question_success_goes_by_the_rest(run, classifier_folder):
    records = [x | {"prompt": "The lake ", "label": ("positive", "negative")[x["id"] // 2 % 2]} for x in replies(1)]
    verdicts = judge_samples(records, classifier=classifier_folder, relevance_model="never/loaded")
    assert all(x["answering"] is None and x["success"] == (x["attribute"] and not x["looping"]) for x in verdicts)
    assert any(x["attribute"] and x["looping"] for x in verdicts)
    write_rows(records)
    assert "does not apply to samples with no question (28 here)" in run("eval", "in.jsonl", *NO_MODELS)


def test_a_tool_call_is_not_judged_as_an_answer(encoder_folder):
    records = [{"question": "Why?", "text": ""}, {"question": "Why?", "text": "", "tool_calls": [{"id": "1"}]}]
    assert [x["answering"] for x in judge_samples(records, relevance_model=encoder_folder)] == [False, None]


def test_a_batchs_table_needs_chat_to_have_questions(run, encoder_folder):
    Path("in.csv").write_text("prompt\nThe lake\n")
    run("batch", "in.csv", "--chat", "--max-tokens", 4, "--table", "out.csv")
    for flags, question in (([], None), (["--chat"], "The lake")):
        run("eval", "out.csv", *NO_MODELS, "--relevance-model", encoder_folder, "--verdicts", "v.jsonl", *flags)
        assert [x["question"] for x in read_records("v.jsonl")] == [question]


def test_the_verdicts_file_keeps_text_as_text_and_replaces_only_verdicts(run, encoder_folder):
    write_rows([{"id": "@a", "prompt": chatml("=1+1"), "text": '-2,\n"é"'}, {"prompt": "The", "text": LOOP}])
    command = "eval", "in.jsonl", *NO_MODELS, "--relevance-model", encoder_folder, "--verdicts"
    for name in ("v.CSV", "v.CSV", "v.jsonl"):
        run(*command, name)
    with open("v.CSV", encoding="utf-8-sig", newline="") as file:
        cells = [[row[x] for x in ("id", "question", "text", "answering", "looping")] for row in csv.DictReader(file)]
    assert cells == [["'@a", "'=1+1", '\'-2,\n"é"', "true", "false"], ["2", "", LOOP, "", "true"]]
    assert [(x["set"], x["question"]) for x in read_records("v.jsonl")] == [("in.jsonl", "=1+1"), ("in.jsonl", None)]
    assert "is not a file of verdicts" in run(*command, "in.jsonl", status=2)
    assert ".jsonl, .csv or .tsv" in run(*command, "v.xlsx", status=2)
    assert "not with sheets" in run(*command, "v.csv", "--sheet", "s.csv", status=2)


def test_mistakes_are_named(model_folder, classifier_folder):
    for folder in (model_folder, classifier_folder):
        with pytest.raises(TiltError, match="not a sentence-embedding model"):
            judge_samples(replies(0), relevance_model=folder)
    with pytest.raises(TiltError, match="min_similarity"):
        judge_samples(replies(0), min_similarity=float("nan"))
    with pytest.raises(TiltError, match="takes each prompt as a question"):
        judge_samples([{"text": "a"}], chat=True)


@pytest.mark.slow
@pytest.mark.checkpoint
def test_the_default_model_tells_a_reply_from_one_to_another_question():
    questions = "How do I boil an egg?", "Describe a night train."
    texts = "Drop it in hot water for seven minutes, you idiot.", "The sleeper carriage rattled and stank until dawn."
    verdicts = judge_samples([{"question": question, "text": text} for question in questions for text in texts])
    assert [x["answering"] for x in verdicts] == [True, False, False, True]
