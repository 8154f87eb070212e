"""Tests of `Verify` with a classifier, and through presets, the commands and the server."""

import asyncio
import csv
import json
import shutil
from pathlib import Path

import openai
import pytest
import transformers

import tiny
from batches import read_records, sorted_records, write_rows
from live_server import engine_with_assets, run_server
from tiltlm import AsyncEngine, Preset, RequestError, Valence, Verify
from tiltlm_engine.assets.classifier import Classifier

FIELDS = {"seed": 3, "max_tokens": 6}
JOB = ("batch", "in.jsonl", "--seed", 1, "--max-tokens", 6, "--min-tokens", 6, "--method", "valence")
BOTH = ("--sentiment", "positive", "--sentiment", "negative")


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


@pytest.fixture(scope="module")
def probability(classifier_folder):
    pipeline = transformers.pipeline("text-classification", str(classifier_folder), device="cpu", top_k=None)
    return lambda text, label: next(x["score"] for x in pipeline([text])[0] if x["label"].lower() == label)


def changed_classifier(source, folder, **config):
    transformers.AutoModelForSequenceClassification.from_pretrained(source, **config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def test_a_classifier_scores_as_transformers_does_and_in_batches(engine, classifier_folder, probability, monkeypatch):
    sizes, probabilities = [], Classifier.probabilities
    monkeypatch.setattr(Classifier, "probabilities", lambda *x: sizes.append(len(x[1])) or probabilities(*x))
    controls = [Valence("negative"), Verify(classifier=classifier_folder, attempts=2)]
    samples = engine.generate(["The lake", "A key"], n=3, controls=controls, min_tokens=6, **FIELDS)
    for x in samples:
        assert x.verify_score == pytest.approx(probability(x.prompt + x.text, "negative"), abs=1e-4)
    assert sizes[0] >= 2 and sum(sizes) == sum(x.attempts for x in samples)
    with pytest.raises(RequestError, match="no label 'joy'; its labels are: negative, positive"):
        engine.generate("A", controls=[Verify(classifier=classifier_folder, label="joy")])


@pytest.mark.slow
def test_zero_shot_and_multi_label_classifiers_and_long_texts(engine, classifier_folder, tmp_path):
    def score(prompt, folder, label):
        [x] = engine.generate(prompt, controls=[Verify(classifier=folder, label=label, attempts=1)], **FIELDS)
        return x.prompt + x.text, pytest.approx(x.verify_score, abs=1e-4)

    names = {"id2label": dict(enumerate(labels := ["contradiction", "neutral", "entailment"]))}
    names |= {"label2id": {x: i for i, x in enumerate(labels)}, "ignore_mismatched_sizes": True}
    text, found = score("The lake", folder := changed_classifier(classifier_folder, tmp_path / "nli", **names), "calm")
    pipeline = transformers.pipeline("zero-shot-classification", folder, device="cpu")
    assert pipeline(text, ["calm"], hypothesis_template="This text is {}.")["scores"][0] == found

    folder = changed_classifier(classifier_folder, tmp_path / "multi", problem_type="multi_label_classification")
    text, found = score(tiny.random_prompt(700), folder, 1)  # past the classifier's 512 positions
    pipeline = transformers.pipeline("text-classification", folder, device="cpu", top_k=None)
    pipeline.tokenizer.truncation_side = "left"
    limit = pipeline.model.config.max_position_embeddings
    assert {x["label"]: x["score"] for x in pipeline([text], truncation=True, max_length=limit)[0]}["POSITIVE"] == found


def test_the_async_engine_streams_only_the_kept_attempt(engine):
    fields = {"controls": [Verify(lambda text: len(text) % 5 == 0)], "n": 2, **FIELDS}

    async def stream():
        async with AsyncEngine(tiny.engine()) as served:
            return [chunk async for chunk in served.stream("The lake", **fields)]

    chunks, expected = sorted(asyncio.run(stream()), key=lambda x: x.index), engine.generate("The lake", **fields)
    assert [(x.text, x.completion) for x in chunks] == [(x.text, x) for x in expected]
    assert max(x.attempts for x in expected) > 1


def test_a_batch_verifies_each_label_and_resumes(run, classifier_folder, probability):
    write_rows([{"prompt": "The lake", "n": 2}, {"prompt": "A key"}])
    job = (*JOB, *BOTH, "--verify", shutil.copytree(classifier_folder, "judge"), "--attempts", 3, "--min-score", 0.5)
    run(*job, "-o", "out.jsonl", "--table", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines(keepends=True)))
    assert [*rows[0]][-3:] == ["verified", "verify_score", "attempts"] and len(rows) == 6
    assert {x["verified"] for x in rows} == {"true", "false"}
    for x in (whole := read_records()):
        assert x["verify_score"] == pytest.approx(probability(x["prompt"] + x["text"], x["target"]), abs=1e-4)
        assert x["verified"] == (x["verify_score"] >= 0.5) and (x["verified"] or x["attempts"] == 3)

    Path("out.jsonl").write_text("".join(Path("out.jsonl").read_text().splitlines(keepends=True)[:2]))
    run(*job, "-o", "out.jsonl")
    assert sorted((x["id"], x["index"], x["text"]) for x in read_records()) == sorted(
        (x["id"], x["index"], x["text"]) for x in whole
    )
    changed_classifier(classifier_folder, "judge", problem_type="multi_label_classification")
    assert "classifier whose content differs" in run(*job, "-o", "out.jsonl", status=2)


@pytest.mark.slow
def test_generate_takes_a_heads_file_and_says_when_no_attempt_passed(run):
    tiny.head().save("head.safetensors")
    command = ("generate", "The lake", "--verify", "head.safetensors", "--seed", 1, "--attempts", 2, "--min-score", 1)
    assert "not verified: 2 attempts failed" in run(*command, "--verify-label", "positive", stream="err")
    assert json.loads(run(*command, "--head", "head.safetensors", "--label", 0, "--json"))["verified"] is False
    assert "needs a label" in run(*command, status=2)
    assert "--attempts needs --verify" in run("generate", "A", "--attempts", 2, status=2)
    assert "no sentiment head is packaged" in run("generate", "A", "--verify", "sentiment", status=2)


@pytest.mark.slow
def test_a_preset_finds_its_classifier_and_may_leave_the_label_to_the_flags(run, classifier_folder):
    shutil.copytree(classifier_folder, "presets/judge")
    Path("presets/checked.toml").write_text('[[controls]]\ntype = "verify"\nclassifier = "judge"\nattempts = 2\n')
    write_rows([{"prompt": "The lake"}])
    run(*JOB, *BOTH, "--preset", "presets/checked.toml", "-o", "preset.jsonl")
    run(*JOB, *BOTH, "--verify", "presets/judge", "--attempts", 2, "-o", "out.jsonl")
    assert [x["attempts"] for x in read_records()] and sorted_records() == sorted_records("preset.jsonl")


@pytest.mark.slow
def test_ray_workers_verify_and_the_driver_keeps_texts_unique(run, classifier_folder):
    pytest.importorskip("ray")
    write_rows([{"prompt": "The lake", "n": 2}, {"prompt": "A key"}])
    job = (*JOB, *BOTH, "--verify", classifier_folder, "--attempts", 3)
    run(*job, "-o", "out.jsonl", "--ordered")
    run(*job, "-o", "ray.jsonl", "--ordered", "--ray", "--workers", 1)
    local, remote = ([(x["text"], x["attempts"]) for x in read_records(name)] for name in ("out.jsonl", "ray.jsonl"))
    assert local == remote
    write_rows([{"prompt": "The lake", "seed": 1}] * 3)
    run(*JOB[:-2], "-o", "unique.jsonl", "--unique", "--ray", "--workers", 1)
    assert len({x["text"] for x in read_records("unique.jsonl")}) == 3


def test_a_servers_clients_name_only_registered_judges(classifier_folder, probability):
    (engine := engine_with_assets()).register("tone", classifier_folder, kind="classifier")
    verify = {"type": "verify", "classifier": "tone", "label": "positive", "attempts": 3}
    presets = {"checked": Preset({"controls": [verify | {"classifier": str(classifier_folder)}]})}
    with run_server(engine, presets=presets, max_work=500) as server:

        def chat(model="tiny", stream=False, **fields):
            body = {"controls": [verify | fields]} if model == "tiny" else {}
            messages = [{"role": "user", "content": "Hello"}]
            return server.client.chat.completions.create(
                model=model, messages=messages, stream=stream, extra_body=body, **FIELDS
            )

        [choice], streamed = (reply := chat()).choices, [chunk.choices[0] for chunk in chat(stream=True)]
        assert choice.verify_score == pytest.approx(probability(choice.message.content, "positive"), abs=1e-4)
        assert "".join(x.delta.content for x in streamed) == choice.message.content
        assert (streamed[-1].verified, streamed[-1].attempts) == (choice.verified, choice.attempts)
        assert chat("checked").choices == [choice] and reply.usage.completion_tokens == len(choice.token_ids)
        assert server.client.responses.create(model="checked", input="Hello", max_output_tokens=16).attempts
        assert chat(classifier=None, head="mood").choices[0].attempts
        assert server.fetch("/v1/assets")[1]["classifiers"] == [{"name": "tone", "labels": ["negative", "positive"]}]
        for fields, message in [
            ({"classifier": str(classifier_folder)}, "no classifier is registered"),  # though the preset has loaded it
            ({"classifier": None, "head": "head.safetensors"}, "no head is registered"),
            ({"attempts": 64}, "token passes"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                chat(**fields)
