"""What one more row in one more step costs the host, in calls of Python and built-in functions."""

import sys

import pytest

import tiny
from tiltlm import NIWF, PPLM, Grounded, Lookahead, Request, Valence, corpus_from_texts
from tiltlm_engine.text.vocabulary import Vocabulary

AIM, LEXICON = {"head": tiny.head(), "label": "positive"}, tiny.lexicon()[0]
KINDS = {
    "plain": {},
    "biases": {
        "controls": [NIWF(corpus_from_texts([tiny.TEXT], tiny.tokenizer())), Valence("positive", lexicon=LEXICON)]
    },
    "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.3},
    "look-ahead": {"controls": [Lookahead(**AIM, candidates=2)]},
    "pplm": {"controls": [PPLM(**AIM, iterations=1, threshold="dynamic", lexicon=LEXICON)]},
}


def generate(engine, requests):
    engine.generate(requests)


def step(engine, requests):
    for request in requests:
        engine.submit(request)
    tiny.drain(engine)


def calls(run, engine, rows, tokens, fields):
    requests = [Request([5 + row] * 4, max_tokens=tokens, ignore_eos=True, seed=row, **fields) for row in range(rows)]
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        run(engine, requests)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize(("run", "most"), [(generate, 5), (step, 20)])
@pytest.mark.parametrize("kind", KINDS)
def test_calls_for_a_row_in_a_step(kind, run, most):
    engine, (few, many), (short, long) = tiny.engine(prefix_cache=False), (5, 25), (8, 72)
    calls(run, engine, 1, 2, KINDS[kind])
    [[a, b], [c, d]] = ([calls(run, engine, x, y, KINDS[kind]) for y in (short, long)] for x in (few, many))
    each = ((d - c) - (b - a)) / ((many - few) * (long - short))
    print(f"{kind}, {run.__name__}: {each:.1f}")
    assert each <= most


@pytest.mark.parametrize(
    "fields",
    [KINDS["penalties"], {"controls": [Grounded()]}, {"num_beams": 3, "controls": [Grounded()], "stop": "zzz"}],
    ids=["penalties", "grounded", "beams"],
)
def test_a_late_step_costs_no_more_than_an_early_one(fields):
    engine = tiny.engine(prefix_cache=False)
    _, first, second, third = (calls(generate, engine, 2, tokens, fields) for tokens in (2, 2, 66, 130))
    assert third - second < 1.1 * (second - first)


def test_a_sample_with_no_stop_string_and_no_reader_is_detokenised_once(monkeypatch):
    engine, lengths, decode = tiny.engine(), [], Vocabulary.decode
    monkeypatch.setattr(Vocabulary, "decode", lambda own, ids: lengths.append(len(ids)) or decode(own, ids))
    [completion] = engine.generate("The lake", max_tokens=50, ignore_eos=True, logprobs=1)
    assert lengths == [completion.prompt_tokens, completion.prompt_tokens + 50]  # the first finds where it starts
