"""Classifier heads: training, their files, and reading labelled text."""

import os
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.optimize import minimize
from scipy.stats import binomtest

import tiny
from tiltlm import PPLM, Engine, Head, RequestError, TiltError, train_head
from tiltlm.engine import core_of
from tiltlm.training.data import read_labelled
from tiltlm.training.frozen_model import frozen_model
from tiltlm.training.heads import fit_logistic, mean_hidden_states, stratified_holdout

EXAMPLES = [('It is "calm", and blue', "good"), ("A secret", "bad"), ("The lake", "good")]


def topic_examples(count=120):
    choose = random.Random(0).choices
    words = {"data": "database tables index query disk the a", "code": "cipher secret key the a"}
    labels = ["data", "code"] * (count // 2)
    return [" ".join(choose(words[label].split(), k=8)) for label in labels], labels


@pytest.fixture(scope="module")
def trained_head():
    model = tiny.model()
    model.name_or_path = "first-model"
    return train_head(tiny.engine_for(model), *topic_examples(), held_out=0.2)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_features_are_the_mean_of_transformers_hidden_states(family):
    model, texts = tiny.model(family), [tiny.random_prompt(length) for length in [1, 1000, 17, 3, *range(30, 70)]]
    means = mean_hidden_states(frozen_model(tiny.engine_for(model)), texts, lambda tokens: None)
    expected = torch.cat([model.base_model(torch.tensor([text])).last_hidden_state.mean(1) for text in texts])
    assert torch.allclose(means, expected, atol=1e-4)


def test_the_fit_reaches_the_optimum_that_scipy_finds():
    torch.manual_seed(0)
    unscaled, classes = torch.randn(90, 4), torch.arange(90) % 3
    unscaled[range(90), classes] += 1.5
    features = unscaled * torch.tensor([100, 1, 0.1, 5]) + 7
    with torch.inference_mode():
        weight, bias, penalty = fit_logistic(features, classes, 3, torch.arange(90) < 21)
    standardised = ((unscaled - unscaled.mean(0)) / unscaled.std(0)).double()

    def logits(params):
        return standardised @ torch.tensor(params[:12]).view(4, 3) + torch.tensor(params[12:])

    def loss(params):
        return float(-logits(params).log_softmax(1)[range(90), classes].mean()) + penalty / 2 * (params[:12] ** 2).sum()

    optimum = minimize(loss, [0.0] * 15).x
    assert torch.allclose((features @ weight.T + bias).softmax(1), logits(optimum).softmax(1).float(), atol=2e-3)


def test_equal_texts_are_held_out_together_and_each_class_keeps_training_examples():
    keys, classes = [(n % 50,) for n in range(200)] + [(98,), (99,)], torch.tensor([0] * 200 + [1, 1])
    held_out = stratified_holdout(keys, classes, 0.2)
    assert (held_out[:200].view(4, 50) == held_out[:50]).all()
    assert (held_out[:50].sum(), held_out[200:].sum()) == (10, 1)
    assert not stratified_holdout(keys, classes, 0.0).any()


def test_a_trained_head_classifies_unseen_text(trained_head):
    texts, labels = (part[120:] for part in topic_examples(200))
    rows = [torch.tensor([[0, *tiny.tokenizer().encode(text)]]) for text in texts]
    model = tiny.model()
    means = torch.cat([model.base_model(row).last_hidden_state.mean(1) for row in rows])
    predictions = [trained_head.labels[i] for i in (means @ trained_head.weight.T + trained_head.bias).argmax(1)]
    assert sum(map(str.__eq__, predictions, labels)) >= 72
    low, high = trained_head.training["interval"]  # by cross-validation, since 24 held-out examples are too few
    assert 0.8 < low < trained_head.training["accuracy"] < high
    assert (trained_head.training["examples"], trained_head.training["held_out"]) == (96, 120)


def test_held_out_examples_never_reach_the_fit():
    texts, labels = topic_examples()
    flipped = labels[:100] + labels[101:] + labels[:1]
    held_out = [n >= 100 for n in range(120)]
    one, other = (train_head(tiny.engine(), texts, targets, held_out=held_out) for targets in (labels, flipped))
    assert torch.equal(one.weight, other.weight)
    assert one.training["accuracy"] == pytest.approx(1 - other.training["accuracy"])


def test_a_saved_head_keeps_its_model_labels_and_format_version(trained_head, tmp_path):
    trained_head.save(tmp_path / "head")
    metadata, loaded = safe_open(tmp_path / "head", "pt").metadata(), Head.load(tmp_path / "head")
    assert (metadata["format_version"], metadata["model"]) == ("1", "first-model")
    assert metadata["labels"] == '["code", "data"]'
    assert torch.equal(loaded.weight, trained_head.weight) and loaded.training == trained_head.training
    assert [path.name for path in tmp_path.iterdir()] == ["head"]


def test_a_stored_head_of_version_1_opens():
    head = Head.load(Path(__file__).parents[1] / "stored" / "head-v1.safetensors")
    assert (head.model, head.labels, head.training) == ("stored", ("no", "yes"), {"accuracy": 0.75})
    assert (head.weight.tolist(), head.bias.tolist()) == ([[0, 1, 2], [3, 4, 5]], [-1, 1])


def test_a_head_is_matched_to_a_model_by_weights_and_not_by_name(trained_head):
    control = PPLM(head=trained_head, label="CODE", iterations=1)
    assert tiny.engine(dtype="bfloat16").generate("a", controls=[control], max_tokens=1)[0].label == "code"
    tuned = tiny.model()
    tuned.transformer.wte.weight.data += 0.01
    for model in (tuned, tiny.model(num_hidden_layers=3), tiny.model(hidden_size=16)):
        model.name_or_path = "second-model"
        with pytest.raises(RequestError, match="first-model.*second-model"):
            tiny.engine_for(model).generate("a", controls=[control])


def test_original_pplm_heads_and_bare_safetensors_load(tmp_path):
    weight, bias = torch.randn(5, 32), torch.randn(5)
    torch.save({"mlp.weight": weight, "mlp.bias": bias}, tmp_path / "new.pt")
    torch.save({"mlp.weight": weight, "mlp.bias": bias}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file({"weight": weight, "bias": bias}, tmp_path / "bare.safetensors")
    for path in tmp_path.iterdir():
        head = Head.load(path)
        assert torch.equal(head.weight, weight) and torch.equal(head.bias, bias) and head.labels == tuple("01234")
    with pytest.raises(RequestError, match="width 32.*width 16"):
        engine = tiny.engine_for(tiny.model(hidden_size=16))
        engine.generate("a", controls=[PPLM(head=tmp_path / "new.pt", label=0)])


def test_an_invalid_head_file_is_refused_and_never_executed(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pair = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}
    torch.save({"weight": Program()}, tmp_path / "a")
    torch.save([1], tmp_path / "b")
    save_file(pair | {"bias": torch.ones(3)}, tmp_path / "c")
    save_file(pair | {"bias": torch.tensor([0, torch.nan])}, tmp_path / "d")
    save_file(pair, tmp_path / "e", {"format": "tiltlm-head", "format_version": "2"})
    (tmp_path / "f").write_bytes((tmp_path / "c").read_bytes()[:-4])
    (tmp_path / "g").write_text("text,label\n")
    (tmp_path / "h").touch()
    messages = ["only tensors", "one weight", "biases", "NaN", "upgrade", "not a readable", "neither", "neither"]
    for name, message in zip("abcdefghi", [*messages, "no head"], strict=True):
        with pytest.raises(TiltError, match=message):
            Head.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"It is ""calm"", and blue",good\nA secret,bad\nThe lake,good\n'),
        (
            "a.csv",
            '\ufeffNotes\r\nID;Class;TEXT\r\n1;good;It is "calm", and blue\r\n;;\r\n2;bad;A secret\r\n3;good;The lake',
        ),
        ("a.csv", 'good,"It is ""calm"", and blue"\nbad,A secret\ngood,The lake\n'),
        ("a.tsv", 'sentence\tlabel\n"It is ""calm"", and blue"\tgood\nA secret\tbad\n\nThe lake\tgood\n'),
        ("a.txt", 'It is "calm", and blue  \tgood\t\nA secret\tbad\nThe lake\tgood\n'),
        ("a.txt", '__label__good\tIt is "calm", and blue\n\n__label__bad A secret\nThe lake __label__good\n'),
        (
            "a.jsonl",
            "".join(f'{{"Text": "{x.replace(chr(34), chr(92) + chr(34))}", "label": "{y}"}}\n' for x, y in EXAMPLES),
        ),
    ],
)
def test_every_format_of_labelled_text_gives_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labelled(tmp_path / name) == EXAMPLES


def test_stray_quotes_in_a_tsv_merge_no_lines(tmp_path):
    (tmp_path / "a.tsv").write_text('" Open\t1\nmiddle\x85on\t0.0\nshut "\t1\n')
    assert read_labelled(tmp_path / "a.tsv") == [('" Open', "1"), ("middle\x85on", "0"), ('shut "', "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,good\nlost,\n", "line 3 has no label"),
        ("a.csv", "text,label\nfine, really,good\n", "line 2 has more"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.txt", "", "no examples"),
        ("a.txt", "just some text\nand more\n", "LABEL=FILE"),
        ("a.txt", "__label__a __label__b two\n", "line 1 has no label, or several"),
        ("a.jsonl", '{"text": "a", "stars": 1}', "--label-column"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1 has no label"),
        ("a.jsonl", '{"text": null, "label": 1}', "line 1 has no text"),
    ],
)
def test_bad_labelled_text_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(TiltError, match=message):
        read_labelled(tmp_path / name)


def test_training_refuses_bad_labels(engine):
    for labels, message in [("aaaa", "from 2 to 256"), ("aAab", "'b' has only one"), ("ab", "as many labels")]:
        with pytest.raises(TiltError, match=message):
            train_head(engine, list("wxyz"), labels)


@pytest.mark.checkpoint
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_packaged_head_classifies_sentiment(name):
    engine = Engine(name, dtype="float32")
    texts = ["The soup was cold, and the waiter rude.", "What a delightful, generous book this is."]
    rows = [core_of(engine).vocabulary.with_bos(engine.tokenizer.encode(text)) for text in texts]
    means = mean_hidden_states(frozen_model(engine), rows, lambda tokens: None)
    head = core_of(engine).assets.head_target(None, 0).head
    assert [head.labels[index] for index in (means @ head.weight.T + head.bias).argmax(1)] == ["negative", "positive"]
    [completion] = engine.generate("The lake", controls=[PPLM(label="positive", threshold="dynamic")], max_tokens=2)
    assert (completion.label, completion.target, len(completion.token_ids)) == ("positive", "positive", 2)


def test_a_head_on_few_examples_is_cross_validated_with_a_wilson_interval(engine):
    texts = [f"{word} {k} {word}" for k in range(20) for word in ("lake", "cipher")]
    report = train_head(engine, texts, ["a", "b"] * 20).training
    assert (report["folds"], report["held_out"], sum(map(sum, report["confusion"]))) == (5, 40, 40)
    wilson = binomtest(round(report["accuracy"] * 40), 40).proportion_ci(method="wilson")
    assert report["accuracy"] > 0.8 and report["interval"] == pytest.approx(list(wilson))
