"""`tiltlm tune`'s metrics, against the engine's samples and transformers' scores."""

import copy
import json
import math
import re
import statistics
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from tiltlm import PPLM, Guidance, LogitBias, Lookahead, Request, Steer, Valence
from tiltlm.batch.tasks import row_seed
from tiltlm.cli.flags import EngineFlags
from tiltlm.evaluation import judge_samples
from tiltlm.tuning.effects import sentiment_of
from tiltlm.tuning.report import is_sound, recommendation
from vector_hooks import decoder_layers, steering_hooks

PROMPTS, FLAGS = ["The lake", "A key"], ["--scales", "2", "-n", 3, "--max-tokens", 6, "--ignore-eos"]


@pytest.fixture
def tune(run):
    Path("prompts.txt").write_text("\ufeff" + "\r\n\r\n".join(PROMPTS))
    tiny.vector().save("vector"), tiny.head().save("head")
    return lambda *flags, **options: run("tune", "prompts.txt", *FLAGS, *flags, **options)


def samples(controls, **fields):
    fields |= {"controls": controls, "n": 3, "max_tokens": 6, "ignore_eos": True}
    return [x for i, text in enumerate(PROMPTS) for x in tiny.engine().generate(text, seed=row_seed(0, i), **fields)]


@torch.no_grad()
def mean_logprob(prompt, sample, steers=(), bos=()):
    model, start = tiny.model(), [*bos, *tiny.tokenizer().encode(prompt)]
    with steering_hooks(decoder_layers(model), steers, len(start)):
        logprobs = model(torch.tensor([start + sample.token_ids])).logits[0, len(start) - 1 :].log_softmax(1)
    return float(logprobs[range(6), sample.token_ids].mean())


@torch.no_grad()
def head_probability(sample):
    ids, head = [0, *tiny.tokenizer().encode(sample.prompt), *sample.token_ids], tiny.head(("a", "b"))
    mean = tiny.model().base_model(torch.tensor([ids])).last_hidden_state[0].mean(0)
    return float((head.weight @ mean + head.bias).softmax(0)[1])


CASES = {
    "--logit-bias 7=2": (LogitBias({7: 2}, strength=2), lambda x: 2 * x.token_ids.count(7) / 6),
    "--vector vector": (
        Steer(tiny.vector(), 2),
        lambda x: mean_logprob(x.prompt, x, [Steer(tiny.vector())]) - mean_logprob(x.prompt, x),
    ),
    "--against road": (Guidance("road", 1), lambda x: mean_logprob(x.prompt, x) - mean_logprob("road", x)),
    "--head head --label 1": (Lookahead(head=tiny.head(), label=1, strength=10), head_probability),
    "--word lake --step-size 1": (PPLM(words="lake", step_size=2), lambda x: x.text.count(" lake") / 6),
}


@pytest.mark.parametrize("flags", CASES)
def test_each_control_has_its_own_measure(tune, flags):
    (control, measure), report = CASES[flags], json.loads(tune(*flags.split(), "--json"))
    defaults = {"add_bos": True, "top_k": 10} if isinstance(control, PPLM | Lookahead) else {}
    assert report["effect"]["kind"] == "own measure" and report["samples"] == 6
    for row, outputs in zip(report["rows"], (samples([], **defaults), samples([control])), strict=True):
        perplexities = [math.exp(-mean_logprob(x.prompt, x, bos=[0] * bool(defaults))) for x in outputs]
        assert row["perplexity"]["value"] == pytest.approx(statistics.fmean(perplexities), rel=1e-3)
        assert row["effect"]["value"] == pytest.approx(statistics.fmean(map(measure, outputs)), abs=1e-3)
        assert row["sample"] == {"prompt": "The lake", "text": outputs[0].text}
    assert report["rows"][1]["effect"]["value"] > report["rows"][0]["effect"]["value"]


def test_a_classifier_judges_and_the_curve_is_drawn(tune, classifier_folder, model_folder):
    flags = ["--vector", "vector", "--classifier", classifier_folder, "--perplexity-model", model_folder]
    assert "--judge-label" in tune(*flags, status=2)
    assert "no label 'joy'" in tune(*flags, "--judge-label", "joy", status=2)
    report = json.loads(tune(*flags, "--judge-label", "Positive", "--json"))
    judge = transformers.pipeline("text-classification", str(classifier_folder), device="cpu")
    for row, outputs in zip(report["rows"], (samples([]), samples([Steer("vector", 2)])), strict=True):
        predictions = judge([x.prompt + x.text for x in outputs])
        assert row["effect"]["value"] == pytest.approx(statistics.fmean(x["label"] == "POSITIVE" for x in predictions))
    flags = ["--chat", "--relevance-model", "none", "--max-perplexity", 99, "--plot", "x.svg"]
    table = tune("--logit-bias", "7=4", "--vector", "vector:0.1", *flags)
    assert "LogitBias strength, Steer strength" in table and "2, 0.2" in table and "<svg" in Path("x.svg").read_text()


def test_a_chat_is_scored_after_the_prompt_that_it_was_written_after(tune):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{{ opening }}{{ messages[0].content }}"
    tiny.model().save_pretrained("chat"), tokenizer.save_pretrained("chat")
    flags = "--model", "chat", "--logit-bias", "7=2", "--relevance-model", "none", "--json"
    chat = json.loads(tune(*flags, "--chat", "--chat-template-kwargs", '{"opening": "We saw "}'))
    Path("prompts.txt").write_text("\n".join(f"We saw {prompt}" for prompt in PROMPTS))
    for row, plain in zip(chat["rows"], json.loads(tune(*flags))["rows"], strict=True):
        assert row["perplexity"] == pytest.approx(plain["perplexity"])


def test_a_sentiment_is_known_as_the_goal():
    controls = Valence("negative"), Steer("sentiment", -1), Lookahead(label="positive"), Steer("v"), PPLM(words="a")
    assert list(map(sentiment_of, controls)) == ["negative", "negative", "positive", None, None]


@pytest.mark.parametrize(
    ("effects", "ratios", "looping", "expected"),
    [
        ([0.5, 0.7, 0.86, 0.9], [1, 1, 1.1, 1.2], [0, 0, 0, 0], 2),
        ([0.5, 0.7, 0.8, 0.99], [1, 1, 1.1, 1.3], [0, 0, 0, 0], 2),
        ([0.5, 0.7, 0.9, 0.99], [1, 1, 0.6, 0.5], [0.1, 0.1, 0.3, 0.9], 1),
        ([0.5, 0.52, 0.9, 0.99], [1, 1, 2, 3], [0, 0, 0, 0], None),
    ],
)
def test_it_recommends_the_weakest_scale_that_matches_the_best_fluent_one(effects, ratios, looping, expected):
    rows = [
        {"scale": scale, "effect": {"value": x, "low": x - 0.05}, "perplexity_ratio": y, "looping": {"value": z}}
        for scale, (x, y, z) in enumerate(zip(effects, ratios, looping, strict=True))
    ]
    rows = [row | {"layer": None, "sound": is_sound(row | {"answering": None}, rows[0], 1.25)} for row in rows]
    assert recommendation(rows)["recommended"] == expected


def test_it_goes_by_success_and_never_recommends_a_strength_that_stops_answering():
    def recommended(answering, success):
        shares = {"effect": [0.4, 0.7, 0.9, 1], "answering": answering, "looping": [0] * 4, "success": success}
        rows = [{name: {"value": x[i], "low": x[i] - 0.05} for name, x in shares.items()} for i in range(4)]
        rows = [row | {"scale": i, "layer": None, "perplexity_ratio": 1} for i, row in enumerate(rows)]
        return recommendation([row | {"sound": is_sound(row, rows[0], 1.25)} for row in rows])["recommended"]

    assert recommended([1, 1, 1, 0.95], [0.4, 0.7, 0.8, 0.95]) == 3
    assert recommended([1, 1, 1, 0.96], [0.4, 0.7, 0.9, 0.92]) == 2
    assert recommended([1, 1, 0.9, 0.9], [0.4, 0.7, 0.8, 0.9]) == 1


def test_a_chats_replies_get_the_verdicts_that_eval_gives(tune, run, classifier_folder, encoder_folder):
    judges = {"classifier": classifier_folder, "relevance_model": encoder_folder, "min_similarity": 0.7}
    flags = [x for name, value in judges.items() for x in ("--" + name.replace("_", "-"), value)]
    flags += ["prompts.txt", "--chat", "--vector", "vector", "--judge-label", "positive", "--scales", 2, "-n", 6]
    flags += ["--max-tokens", 12, "--ignore-eos"]
    rows = json.loads(run("tune", *flags, "--json"))["rows"]
    for row, controls in zip(rows, ([], [Steer("vector", 2)]), strict=True):
        fields = {"controls": controls, "n": 6, "max_tokens": 12, "ignore_eos": True}
        requests = [
            Request(messages=[{"role": "user", "content": x}], metadata={"question": x}, seed=row_seed(0, i), **fields)
            for i, x in enumerate(PROMPTS)
        ]
        verdicts = judge_samples(tiny.engine().generate(requests), label="positive", **judges)
        for name, key in {"effect": "attribute", "answering": "answering", "success": "success"}.items():
            assert row[name]["value"] == pytest.approx(statistics.fmean(x[key] for x in verdicts))
    assert any(0 < row["success"]["value"] < row["effect"]["value"] for row in rows)
    grid = run("tune", *flags, "--layers", "0")
    assert "A cell has the success" in grid and "answer their question" in grid


def test_of_the_weakest_good_cells_it_recommends_the_best_block():
    cells = [(0, None, 0.5, True), (1, 0, 0.86, True), (1, 1, 0.88, True), (1, 2, 0.99, False), (2, 0, 0.9, True)]
    rows = [{"scale": s, "layer": n, "effect": {"value": x, "low": x - 0.05}, "sound": ok} for s, n, x, ok in cells]
    assert recommendation(rows) == {"recommended": 1, "recommended_layer": 1}


def test_each_cell_of_the_grid_is_the_vector_at_one_block(tune, run):
    flags = "prompts.txt", *FLAGS[2:], "--vector", "vector", "--layers", "all", "--scales", "2,1"
    rows = json.loads(run("tune", *flags, "--json"))["rows"]
    assert [(row["scale"], row["layer"]) for row in rows] == [(0, None), (1, 0), (1, 1), (2, 0), (2, 1)]
    for row in rows[1:]:
        outputs = samples([Steer(tiny.vector(), row["scale"], layers=[row["layer"]])])
        assert row["effect"]["value"] == pytest.approx(
            statistics.fmean(map(CASES["--vector vector"][1], outputs)), 1e-3
        )


@pytest.mark.slow
def test_a_vector_that_is_named_and_no_file_is_swept_in_a_chat(tune, encoder_folder, monkeypatch):
    def load_with_a_name(flags, load=EngineFlags.load):
        (engine := load(flags)).register("formal", tiny.vector())
        return engine

    monkeypatch.setattr(EngineFlags, "load", load_with_a_name)
    flags = "--chat", "--layers", "all", "--relevance-model", encoder_folder, "--json"
    named = json.loads(tune("--vector", "formal", *flags))
    assert named == json.loads(tune("--vector", "vector", *flags))
    assert all(row["answering"] and not row["success"] for row in named["rows"])


@pytest.mark.slow
def test_the_grid_is_printed_and_drawn(tune, run):
    tiny.vector(0, [1]).save("lone")
    flags = (
        "tune",
        "prompts.txt",
        *FLAGS[2:],
        "--vector",
        "lone",
        "--layers",
        "0,-1",
        "--scales",
        "1,2",
        "--max-perplexity",
        99,
    )
    report, lines = json.loads(run(*flags, "--json")), run(*flags, "--plot", "x.svg").splitlines()
    for row in report["rows"][1:]:
        cell = re.split(r"\s{3,}", lines[1 + row["layer"]])[int(row["scale"])]
        assert cell.startswith(f"{row['effect']['value']:.3f} {row['perplexity_ratio']:.2f}x")
    assert f"Recommended: {report['recommended']:g} at block {report['recommended_layer']}" in lines[-1]
    assert Path("x.svg").read_text().count("<image") >= 2


PAIRS = [("The lake was calm and we saw the\n key", "The lake was calm and we saw the\n road"), ("A\n7)", "A\n8)")]


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_two_choice_pairs_are_scored_as_hooks_score_them(run, chat):
    Path("pairs.CSV").write_text("\ufeffno,Yes\n" + "".join(f'"{b}","{a}"\n' for a, b in PAIRS), newline="\r\n")
    tiny.vector().save("vector")
    model, tokenizer = tiny.model(), tiny.tokenizer()
    flags = [
        "pairs.CSV",
        "--toward",
        "yes",
        "--away",
        "no",
        "--vector",
        "vector:0.5",
        "--scales",
        2,
        *["--chat"] * chat,
    ]

    def encode(text):
        question, answer = text.split("\n")
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer.strip()}]
        rendered = tokenizer.apply_chat_template(turns, tokenize=False, continue_final_message=True)
        return tokenizer.encode(rendered if chat else text)

    def probabilities(pair, row):
        toward, away = map(encode, pair)
        shared = next(i for i, (a, b) in enumerate(zip(toward, away, strict=False)) if a != b)
        steer = Steer(tiny.vector(), row["scale"] / 2, layers=None if row["layer"] is None else [row["layer"]])
        with steering_hooks(decoder_layers(model), [steer], shared):
            return model(torch.tensor([toward[:shared]])).logits[0, -1].softmax(0)[[toward[shared], away[shared]]]

    for layers, cells in ((["--layers", "0-1"], [(-2, 0), (-2, 1), (2, 0), (2, 1)]), ([], [(-2, None), (2, None)])):
        rows = json.loads(run("tune", *flags, *layers, "--json"))["rows"]
        assert [(row["scale"], row["layer"]) for row in rows] == [(0, None), *cells]
        for row in rows:
            both = torch.stack([probabilities(pair, row) for pair in PAIRS])
            assert row["probability"] == pytest.approx(float((both[:, 0] / both.sum(1)).mean()), abs=1e-4)
            assert row["answered"] == pytest.approx(float(both.sum(1).mean()), rel=1e-3)
            assert row["effect"]["value"] == pytest.approx(row["probability"] - rows[0]["probability"])
            assert row["sound"] == (row["answered"] >= 0.8 * rows[0]["answered"])
        if chat:
            assert f"{rows[-1]['effect']['value']:+.1%}" in run("tune", *flags, *layers, "--plot", "x.png")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--niwf --layers all", "--layers needs a vector"),
        ("--vector vector --layers 3-1", "--layers takes all"),
        ("--vector vector --layers 2", "blocks end at 1"),
        ("--vector vector --toward a", "go together"),
        ("--vector vector --niwf --toward a --away b", "only vectors"),
        ("--vector vector --toward a --away b", "pair 2 is no two-choice question"),
        ("--vector vector --toward a --away c", "--away"),
        ("--vector vector --toward a --away b --chat", "a last line of its own"),
    ],
)
def test_a_sweeps_mistakes_are_named(tune, flags, message):
    pairs = [{"a": "The 1", "b": "The 2"}, {"a": "The lake", "b": "The " + tiny.TEXT[:80]}]
    Path("prompts.txt").write_text("\n".join(map(json.dumps, pairs)) if "--toward" in flags else "The")
    assert message in tune(*flags.split(), status=2)


def test_mistakes_are_named(tune):
    assert "a control that has a strength" in tune(status=2)
    assert all("--scales takes" in tune("--niwf", "--scales", bad, status=2) for bad in ("0", "-1", "nan", "x"))
    Path("prompts.txt").write_text("\n")
    assert "from 1 to" in tune("--niwf", status=2)
