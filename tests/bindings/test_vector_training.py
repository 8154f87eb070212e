"""Training's gradient against autograd, and its results against transformers with forward hooks."""

import random

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm import Engine, LogitBias, Steer, TiltError, Vector, train_vector
from tiltlm.training.frozen_model import TokenisedText, frozen_model
from tiltlm.training.texts import calibration_texts, instructed_replies, most_distinctive, select_texts
from vector_hooks import decoder_layers, steering_hooks

WATER, CODES = ("lake", "water", "calm"), ("cipher", "key", "database")


def sentences(words):
    rng = random.Random(0)
    return ["The " + " ".join(rng.choices([*words, "the", "and"], k=6)) for _ in range(40)]


@pytest.mark.parametrize(
    ("family", "settings", "device"),
    [("gpt2", {}, "cpu"), ("mistral", {"sliding_window": 4}, "cpu"), ("llama", {}, "replayed")],
    indirect=["device"],
)
def test_the_gradient_is_autograds(family, settings, device):
    model, table = tiny.model(family, **settings), torch.randn(2, 2, 32, requires_grad=True)
    texts, rows = [TokenisedText(tuple(tiny.random_prompt(x)), y) for x, y in [(9, 2), (3, 1), (20, 17)]], [1, 0, 1]
    for text, row in zip(texts, rows, strict=True):
        ids, steered = torch.tensor(text.ids), (torch.arange(len(text.ids)) >= text.prompt_len - 1)[:, None]
        shifts = [lambda _, __, out, shift=steered * direction: out + shift for direction in table[row]]
        hooks = [layer.register_forward_hook(shift) for layer, shift in zip(decoder_layers(model), shifts, strict=True)]
        F.cross_entropy(
            model(ids[None]).logits[0, text.prompt_len - 1 : -1], ids[text.prompt_len :], reduction="sum"
        ).backward()
        for hook in hooks:
            hook.remove()
    native = frozen_model(tiny.engine_on(device, tiny.model(family, **settings)))
    mean, _ = native.gradient(texts, rows, table.detach())
    torch.testing.assert_close(
        mean * sum(len(text.ids) - text.prompt_len for text in texts), table.grad, atol=1e-3, rtol=1e-3
    )


@torch.no_grad()
def logprobs(model, text, controls):
    with steering_hooks(decoder_layers(model), controls, text.prompt_len):
        return model(torch.tensor([text.ids])).logits[0, text.prompt_len - 1 : -1].log_softmax(1)


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_it_points_toward_the_first_set_and_moves_the_model_as_far_as_it_says(options, monkeypatch):
    monkeypatch.setattr("tiltlm.training.vectors.COMMON_SHARE", 0)  # which is added after the scaling
    model, engine, stages = tiny.model(), tiny.engine(**options), {}
    with torch.inference_mode():
        vector = train_vector(
            engine, sentences(WATER), iter(sentences(CODES)), progress=lambda name, *done: stages.update({name: done})
        )
    assert vector.layers == [1] and vector.training["examples"] == [40, 40] and stages["fitting"] == (32, 32)
    water, codes = ([tiny.tokenizer().encode(f" {word}")[0] for word in words] for words in (WATER, CODES))
    for sign, side in (1, vector), (-1, vector.opposite):
        divergences = []
        for text in calibration_texts(engine, 0):
            plain, steered = logprobs(model, text, []), logprobs(model, text, [Steer(side)])
            assert sign * (steered - plain)[:, water].mean() > sign * (steered - plain)[:, codes].mean()
            divergences += F.kl_div(plain, steered, reduction="none", log_target=True).sum(1).tolist()
        assert sum(divergences) / len(divergences) == pytest.approx(vector.training["divergence"], rel=0.1)
    with pytest.raises(TiltError, match="other weights"):
        tiny.engine("llama").register("foreign", vector)


def test_a_seed_gives_one_vector_and_long_texts_are_not_cut_off():
    engine, texts = tiny.engine(), ["a " * 200 + ending for ending in ("lake water", "cipher key")]
    one, same = (train_vector(engine, texts[:1], texts[1:], steps=3) for _ in range(2))
    assert isinstance(one, Vector) and torch.equal(one.directions[1], same.directions[1])
    other = train_vector(engine, texts[:1], [texts[1].replace("key", "road")], steps=3)
    assert not torch.equal(one.directions[1], other.directions[1])


def test_of_too_many_texts_it_takes_those_that_tell_the_sets_apart():
    shared, distinctive = [TokenisedText((0, 1, 2, 3), 2)] * 20, TokenisedText((0, 1, 7, 3), 2)
    assert most_distinctive([*shared, distinctive, *shared], [*shared, TokenisedText((0, 1, 8, 3), 2), *shared], 1) == [
        distinctive
    ]


def test_each_side_makes_its_replies_likelier_than_the_attribute_alone_would(monkeypatch):
    def chats(words):
        return [[{"role": "user", "content": "A"}, {"role": "assistant", "content": x}] for x in sentences(words)]

    model, engine, sides = tiny.model(), tiny.engine(), (chats(WATER), chats(CODES))
    vector = train_vector(engine, *sides, steps=8)
    monkeypatch.setattr("tiltlm.training.vectors.COMMON_SHARE", 0)
    axis = train_vector(engine, *sides, steps=8)
    for sign, texts in zip((1, -1), select_texts(engine, *sides, 4, 0), strict=True):
        assert engine.tokenizer.decode(texts[0].ids[: texts[0].prompt_len]) == "user: A<end>assistant:"
        losses = [
            sum(F.nll_loss(logprobs(model, x, [Steer(v, sign)]), torch.tensor(x.ids[x.prompt_len :])) for x in texts)
            for v in (vector, axis)
        ]
        assert losses[0] < losses[1]


@pytest.mark.parametrize(("long", "ends"), [("the key and the cipher " * 3, [True, False]), ("the key", [False] * 2)])
def test_only_a_much_shorter_side_learns_where_replies_end(long, ends):
    engine, user = tiny.engine(), {"role": "user", "content": "A"}
    sides = ([[user, {"role": "assistant", "content": x}]] for x in ("the lake", long))
    assert [x.ids[-1] == engine.tokenizer.eos_token_id for [x] in select_texts(engine, *sides, 4, 0)] == ends


def test_replies_to_instructions_are_set_after_the_bare_questions():
    engine = tiny.engine()
    one, other = instructed_replies(engine, ["Be calm.", "Be loud."], 0, lambda stage, total: lambda: None)
    assert [x.ids[: x.prompt_len] for x in one] == [x.ids[: x.prompt_len] for x in other] and one != other
    assert "Be " not in engine.tokenizer.decode(one[0].ids[: one[0].prompt_len])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"toward": ["a b"]}, "either two sets"),
        ({"toward": ["a b"], "away": ["c d"], "toward_prompt": "x"}, "either two sets"),
        ({"toward": "a b", "away": ["c d"]}, "a list of texts"),
        ({"toward": ["a b"], "away": [None]}, "away must be text"),
        ({"toward": ["a b"], "away": ["a b "]}, "the same texts"),
        ({"toward": ["a b"], "away": ["", "a"]}, "away has no text"),
        ({"toward": ["a b"], "away": [[{"role": "user", "content": "c d"}]]}, "text 1 of away is a chat"),
        ({"toward_prompt": "x", "away_prompt": "x"}, "the same"),
        ({"toward": ["a b"], "away": ["c d"], "steps": 0}, "steps must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(TiltError, match=message):
        train_vector(tiny.engine(), **arguments)


def test_instructions_need_a_chat_model():
    with pytest.raises(TiltError, match="no chat template"):
        train_vector(Engine.from_model(tiny.model(), tiny.sentencepiece_like()), toward_prompt="a", away_prompt="b")


@pytest.mark.checkpoint
def test_the_packaged_vector_points_toward_positive():
    engine = Engine("openai-community/gpt2", device="cpu", dtype="float32")
    good, bad = (engine.tokenizer.encode(word)[0] for word in (" great", " bad"))
    only, odds = LogitBias({good: 50, bad: 50}), []
    for strength in (-1, 0, 1):
        [sample] = engine.generate("It was", controls=[Steer("sentiment", strength), only], max_tokens=1, logprobs=2)
        odds.append(dict(sample.logprobs[0])[good] - dict(sample.logprobs[0])[bad])
    assert odds[0] + 0.5 < odds[1] < odds[2] - 0.5
