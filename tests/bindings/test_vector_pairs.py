"""Vectors by mean difference and PCA, against hooks on transformers and float64 formulas."""

import json
import lzma
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm import Engine, Probe, Request, Steer, TiltError, Vector, train_vector
from tiltlm.training import contrast
from tiltlm.training.texts import calibration_texts
from vector_hooks import decoder_layers, steering_hooks


def sentences(words, count=20):
    rng = random.Random(words[0])
    return ["The " + " ".join(rng.choices([*words, "the", "and", "a"], k=rng.randint(4, 9))) for _ in range(count)]


WATER, CODES = sentences(["lake", "water", "calm"]), sentences(["cipher", "key", "database"])


def turns(texts):
    return [[{"role": "user", "content": text}] for text in texts]


@torch.no_grad()
def hooked_states(model, text):
    """Returns float64 [layers, tokens, width]."""
    tokenizer, outputs = tiny.tokenizer(), []
    if not isinstance(text, str):
        text = tokenizer.apply_chat_template(text, add_generation_prompt=True, tokenize=False)
    hooks = [layer.register_forward_hook(lambda _, __, x: outputs.append(x[0])) for layer in decoder_layers(model)]
    model(torch.tensor([tokenizer.encode(text)]))
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs).double().numpy()


def formula(toward, away, sink, method):
    """Returns the direction and the threshold for states [texts, width]."""
    projector = np.eye(toward.shape[1]) - (0 if sink is None else np.outer(sink, sink) / (sink @ sink))
    direction = projector @ (toward.mean(0) - away.mean(0))
    if method == "pca":
        centred = np.concatenate([toward - (toward + away) / 2, away - (toward + away) / 2]) @ projector
        component = np.linalg.eigh(np.cov(centred.T))[1][:, -1]
        direction = component * (component @ direction)
    return direction, (toward.mean(0) + away.mean(0)) / 2 @ direction / np.linalg.norm(direction)


@pytest.mark.parametrize(
    ("method", "pool", "sides", "path"),
    tiny.slow_except(
        [0],
        [
            ("mean", "mean", (WATER, CODES[:13]), "fast"),
            ("pca", "last", (WATER, CODES), "fast"),
            ("pca", "mean", (turns(WATER), turns(CODES)), "general"),
            ("mean", "last", (WATER, CODES), "general"),
            ("mean", "mean", (turns(WATER), turns(CODES)), "fast"),
        ],
    ),
)
def test_the_directions_the_report_and_the_probe_match_hooks_and_formulas(method, pool, sides, path, monkeypatch):
    model, folds = tiny.model() if path == "fast" else tiny.model("opt", ffn_dim=16), []
    engine = tiny.engine_for(model)
    assert engine.fast_path == (path == "fast")
    assign = contrast.assign_folds
    monkeypatch.setattr(contrast, "assign_folds", lambda *x: folds.extend(assign(*x)) or folds)
    vector = train_vector(engine, *map(iter, sides), method=method, pool=pool)
    report, states = vector.training, [[hooked_states(model, text) for text in side] for side in sides]
    assert [row["layer"] for row in report["separation"]] == vector.layers == [0, 1]
    for layer, row in enumerate(report["separation"]):
        pooled = [np.stack([x[layer].mean(0) if pool == "mean" else x[layer, -1] for x in side]) for side in states]
        sink = np.mean([x[layer, 0] for side in states for x in side], 0) if pool == "mean" else None
        direction, threshold = formula(*pooled, sink, method)
        np.testing.assert_allclose(vector.directions[layer] / report["scale"], direction, atol=1e-4)
        assert row["threshold"] == pytest.approx(threshold, abs=1e-4)

        margins = [], []
        for fold in range(5):
            held_out = [x.numpy() == fold for x in folds]
            unit, middle = formula(pooled[0][~held_out[0]], pooled[1][~held_out[1]], sink, method)
            for side in (0, 1):
                margins[side].extend(pooled[side][held_out[side]] @ unit / np.linalg.norm(unit) - middle)
        above, below = map(np.array, margins)
        assert row["auc"] == pytest.approx((above[:, None] > below).mean(), abs=1e-4)
        assert row["accuracy"] == pytest.approx(((above > 0).mean() + (below < 0).mean()) / 2, abs=1e-4)
        spread = np.sqrt((above.var(ddof=1) + below.var(ddof=1)) / 2)
        assert row["effect_size"] == pytest.approx((above.mean() - below.mean()) / spread, abs=1e-3)

    # The suggested probe stops just those prompts whose pooled state lies past the threshold.
    layer, probe = report["probe"]["layer"], Probe(vector, **report["probe"], stop=True)
    assert report["separation"][layer]["accuracy"] == max(row["accuracy"] for row in report["separation"])
    unit = F.normalize(vector.directions[layer], dim=0).double().numpy()
    readings = [x[layer] @ unit for side in states for x in side]
    expected = [(x.mean() if pool == "mean" else x[-1]) > report["separation"][layer]["threshold"] for x in readings]
    fields = [{"prompt" if isinstance(text, str) else "messages": text} for side in sides for text in side]
    samples = engine.generate([Request(**x, controls=[probe], max_tokens=1) for x in fields])
    assert [x.finish_reason == "content_filter" for x in samples] == expected and len(set(expected)) == 2


@pytest.mark.slow
@torch.no_grad()
def test_strength_1_moves_the_model_as_far_as_the_report_says():
    model, engine, divergences = tiny.model(), tiny.engine(), []
    vector = train_vector(engine, WATER, CODES, method="mean")
    for i, text in enumerate(calibration_texts(engine, 0)):
        logprobs = []
        for controls in ([], [Steer(vector, (-1) ** i)]):
            with steering_hooks(decoder_layers(model), controls, text.prompt_len):
                logprobs.append(model(torch.tensor([text.ids])).logits[0, text.prompt_len - 1 : -1].log_softmax(1))
        divergences += F.kl_div(*logprobs, reduction="none", log_target=True).sum(1).tolist()
    assert np.mean(divergences) == pytest.approx(vector.training["divergence"], rel=0.1)


def test_pca_finds_the_top_component_of_wide_noisy_states():
    toward, away = np.random.default_rng(0).normal(size=(2, 300, 200))
    toward[:, 0] += 2
    direction, _ = contrast.fit_direction(torch.tensor(toward), torch.tensor(away), "pca")
    np.testing.assert_allclose(direction, formula(toward, away, None, "pca")[0], atol=1e-3)


def test_a_sentence_and_all_its_rewrites_share_a_fold():
    toward, away = [*range(10), 0, 1, 1], [*"abcdefghij", "k", "k", "l"]
    for seed in range(5):
        first, second = contrast.assign_folds(toward, away, True, seed)
        assert first.equal(second) and len(first[[0, 1, 10, 11, 12]].unique()) == 1 and len(first.unique()) == 5
    assert not contrast.assign_folds(range(10), "a" * 10, True, 0)


def test_tied_readings_count_half():
    assert contrast.separation(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 0.0]))["auc"] == 3.5 / 4


@pytest.mark.slow
def test_a_large_set_is_subsampled_by_pair_and_read_at_the_end_where_it_differs(monkeypatch):
    monkeypatch.setattr(contrast, "MAX_EXAMPLES", 8)
    engine, read, stages = tiny.engine(), [], {}
    hidden_states = engine.hidden_states
    monkeypatch.setattr(Engine, "hidden_states", lambda _, x, **y: hidden_states(read.append(list(x)) or read[-1], **y))
    sides = ([f"{text} {ending}" for text in WATER] for ending in ("a", "the"))
    report = train_vector(engine, *sides, method="pca", progress=lambda name, *x: stages.update({name: x})).training
    assert (report["pool"], report["probe"]["pool"], report["examples"]) == ("last", "token", [8, 8])
    assert [ids[:-1] for ids in read[0]] == [ids[:-1] for ids in read[1]] and len(read) == 2
    assert stages["reading"] == (16, 16)


@pytest.mark.slow
@pytest.mark.parametrize("differ", [True, False])
def test_only_sets_that_no_block_separates_get_a_warning(differ, caplog):
    water = sentences(["lake", "water", "calm"], 200)
    away = sentences(["cipher", "key", "database"], 100) if differ else water[100:]
    train_vector(tiny.engine(), water[:100], away, method="mean")
    assert ("hardly tells the sets apart" in caplog.text) != differ


@pytest.mark.slow
def test_one_pair_gives_a_vector_and_no_probe(caplog):
    vector = train_vector(tiny.engine(), WATER[:1], CODES[:1], method="pca")
    assert vector.layers == [0, 1] and "probe" not in vector.training and "too few" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "pca", "away": CODES[:3]}, "needs pairs, but toward has 20 texts and away has 3"),
        ({"method": "lda"}, "method must be"),
        ({"pool": "max"}, "pool must be"),
        ({"method": "likelihood", "pool": "last"}, "pool is for"),
        ({"steps": 3}, "takes no steps"),
        ({"away": WATER[::-1]}, "the same texts"),
        ({"away": []}, "away has no text"),
        ({"away": ["a b", " "]}, "text 2 of away must be"),
        ({"away": [None]}, "away must be text"),
        ({"away": ["a b", "a " * 2000]}, "text 2 of away: .* tokens"),
        ({"away": [[{"content": "a"}]]}, "text 1 of away: .*role"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(TiltError, match=message):
        train_vector(tiny.engine(), **{"toward": WATER, "away": CODES, "method": "mean"} | arguments)


@pytest.mark.slow
def test_the_command_reads_pairs_or_labelled_texts_and_its_file_keeps_the_report(run):
    pairs = [{"water": a, "codes": b} for a, b in zip(WATER, CODES, strict=True)]
    Path("pairs.json.xz").write_bytes(
        lzma.compress(json.dumps([{"water": "The sea", "codes": None}, *pairs], indent=2).encode())
    )
    command = "vector", "train", "--toward", "water", "--away", "codes", "-o", "v"
    output = run(*command, "pairs.json.xz", "--method", "pca", "--chat")
    expected = train_vector(tiny.engine(), turns(WATER), turns(CODES), method="pca")
    assert Vector.load("v").training == expected.training and run("vector", "show", "v") in output
    assert torch.equal(Vector.load("v").directions[1], expected.directions[1])
    assert (
        'Probe(vector, layer={layer}, pool="prompt", above={above:.5g})'.format(**expected.training["probe"]) in output
    )

    rows = [*(f"{x},water" for x in WATER), *(f"{x},codes" for x in CODES[:9])]
    Path("all.csv").write_text("\n".join(["text,label", *rows]))
    report = json.loads(run(*command, "all.csv", "--method", "mean", "--pool", "last", "--json"))
    assert (report["examples"], report["pool"]) == ([20, 9], "last")
    assert "needs pairs" in run(*command, "all.csv", "--method", "pca", status=2)
    assert "--chat is for" in run(*command, "all.csv", "--chat", status=2)
