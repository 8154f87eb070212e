"""`tiltlm summarize` and `tiltlm explain`, against the engine and transformers."""

import functools
import json
import math
from pathlib import Path

import pytest
import torch

import tiny
from batches import read_records, write_rows
from tiltlm import NIWF, PPMI, Completion, Engine, Grounded, RowView, Scope
from tiltlm.summaries import Summariser
from tiltlm_engine.text.vocabulary import Vocabulary

ARTICLE = "The cipher needs a key. The lake is calm. The road runs past the lake."


def save_model_and_article(model):
    """Saves the model and the article in the working folder, and returns an engine for the model."""
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("article.txt").write_bytes(
        b"\xef\xbb\xbf" + ARTICLE.replace(" is", "\r\nis").replace(". ", ".\r\n\r\n").encode()
    )
    return Engine.from_model(model, tiny.tokenizer())


def summarize(run, *flags, **options):
    return run("summarize", "article.txt", "--model", "model", *flags, **options)


@pytest.mark.parametrize("family", ["bart", "pegasus"])
@pytest.mark.slow
def test_summaries_are_the_engines(run, family):
    engine = save_model_and_article(tiny.seq2seq(family, num_beams=3, max_length=12))
    [plain] = engine.generate(ARTICLE)
    [about] = engine.generate(ARTICLE, controls=[PPMI("prompt", "road", strength=9), Grounded()])
    printed = json.loads(summarize(run, "--about", "road", "--strength", 9, "--compare", "--json"))
    assert printed["unsteered"]["token_ids"] == plain.token_ids and printed["token_ids"] == about.token_ids
    assert printed["score"] == pytest.approx(about.score) != plain.score
    [free] = engine.generate(ARTICLE, controls=[PPMI("prompt", "road", strength=9)])
    printed = json.loads(summarize(run, "--about", "road", "--strength", 9, "--no-grounded", "--json"))
    assert printed["token_ids"] == free.token_ids != plain.token_ids
    [page] = engine.generate(ARTICLE, controls=[NIWF("notes.txt", form="additive", strength=9)], num_beams=2)
    flags = ["--niwf-corpus", "notes.txt", "--niwf-form", "additive", "--strength", 9, "--num-beams", 2]
    assert json.loads(summarize(run, *flags, "--json"))["token_ids"] == page.token_ids
    assert summarize(run, *flags, "--compare").startswith("plain    ")
    write_rows([{"prompt": ARTICLE}])
    run("batch", "in.jsonl", "-o", "out.jsonl", "--model", "model", "--seed", 0)
    assert read_records()[0]["token_ids"] == plain.token_ids


@pytest.mark.parametrize(("needed", "used"), [(3, 3), (4, 4.5), (9, 3)])
def test_about_takes_the_lowest_strength_that_names_the_topic(run, monkeypatch, needed, used):
    def summarise(self, prompt, controls, fields):
        texts = ["A broad lake.", "The roads run." if controls[0].strength >= needed else "A key."]
        return [Completion(id=0, text=text) for text in texts]

    save_model_and_article(tiny.seq2seq("bart"))
    monkeypatch.setattr(Summariser, "summarise", summarise)
    printed = json.loads(summarize(run, "--about", "road", "--json"))
    assert (printed["strength"], printed["text"]) == (used, "A broad lake." if needed == 9 else "The roads run.")
    assert ("does not name 'road'" in summarize(run, "--about", "road", stream="err")) == (needed == 9)


@pytest.mark.parametrize(
    ("output", "copied"),
    [
        ("", [" The", " Data"]),
        (" The", [" road"]),
        (" The road runs past", [" the"]),
        (" The key.", [" The", " Data"]),
        (" road", []),
        (" The key a.", []),
        (" The KEY.", [" The", " Data"]),
    ],
)
def test_grounding_leaves_the_models_own_choices_and_the_articles_wording(output, copied):
    encode, logits = tiny.tokenizer().encode, torch.zeros(1, len(tiny.tokenizer()))
    logits[0, 5:8] = torch.tensor([9, 9 + math.log(0.21), 9 + math.log(0.19)])
    state = functools.reduce(
        Grounded().advance, encode(output), Grounded().start(Scope(Vocabulary(tiny.tokenizer()), None))
    )
    row = RowView(encode("A key. The road runs past the lake. Data. a cipher"), encode(output), state)
    allowed = Grounded().adjust(logits, [row])[0].isfinite().nonzero()[:, 0]
    assert set(allowed.tolist()) == {5, 6, *(encode(text)[0] for text in copied)}


def test_t5_gets_its_prefix_and_settings(run):
    model = tiny.seq2seq("t5")
    task = {"num_beams": 2, "max_length": 9, "no_repeat_ngram_size": 1}
    model.config.task_specific_params = {"summarization": {"prefix": "summarize: ", **task}}
    save_model_and_article(model)
    expected = model.generate(
        torch.tensor([tiny.tokenizer().encode("summarize: " + ARTICLE)]), renormalize_logits=True, **task
    )
    assert json.loads(summarize(run, "--json"))["token_ids"] == expected[0, 1:].tolist()


def test_a_long_article_is_never_truncated_silently(run, model_folder):
    save_model_and_article(tiny.seq2seq("bart", max_length=5))
    assert "zebra" in summarize(run, "--about", "zebra", status=2)
    assert "not an encoder-decoder" in run("summarize", "article.txt", "--model", model_folder, status=2)
    Path("article.txt").write_text(tiny.TEXT * 2)
    assert "model takes 128; shorten it, or pass --truncate" in summarize(run, status=2)
    assert "left out its last" in summarize(run, "--truncate", stream="err")
    assert 120 < json.loads(summarize(run, "--truncate", "--json"))["prompt_tokens"] <= 128


def test_explain_gives_the_models_log_probabilities(run):
    flags = ["--logit-bias", "7=9", "--logit-bias", "8=-inf", "--niwf", "--top", 3, "--temperature", 2]
    report = json.loads(run("explain", "The lake", *flags, "--json", "--plot", "next.png"))
    assert report["conditions"] == ["unsteered", "temperature 2", "NIWF", "LogitBias", "together"]
    logits = tiny.model()(torch.tensor([tiny.tokenizer().encode("The lake")])).logits[0, -1].detach().double()
    biased = logits.clone()
    biased[7], biased[8] = biased[7] + 9, -torch.inf
    ids = [token["id"] for token in report["tokens"]]
    assert ids[:3] == logits.topk(3).indices.tolist() and 7 in ids
    for name, expected in {"unsteered": logits, "temperature 2": logits / 2, "LogitBias": biased}.items():
        assert [x["logprobs"][name] for x in report["tokens"]] == pytest.approx(
            expected.log_softmax(0)[ids].tolist(), abs=1e-4
        )
    assert Path("next.png").read_bytes().startswith(b"\x89PNG")
    header, first, *_ = run("explain", "The lake", *flags).splitlines()
    assert header.split()[:2] == ["token", "unsteered"] and f"{logits.log_softmax(0).max():.2f}" in first


def test_explain_shows_pplm_look_ahead_and_encoder_decoders(run):
    tiny.head().save("head.safetensors")
    for method in ("pplm", "lookahead"):
        report = json.loads(
            run("explain", "The lake", "--head", "head.safetensors", "--label", 0, "--method", method, "--json")
        )
        assert any(x["logprobs"]["unsteered"] != x["logprobs"][report["conditions"][-1]] for x in report["tokens"])
    save_model_and_article(
        tiny.seq2seq("bart", num_beams=3, forced_bos_token_id=3, forced_eos_token_id=0, min_length=9)
    )
    assert len(json.loads(run("explain", ARTICLE, "--model", "model", "--json"))["tokens"]) >= 10


def test_in_a_chat_explain_guides_away_from_a_users_turn(run):
    control = {"type": "guidance", "against": [{"role": "user", "content": "The road"}]}
    command = "explain", "The lake", "--chat", "--json"
    assert run(*command, "--against", "The road") == run(*command, "--control", json.dumps(control))
