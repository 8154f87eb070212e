"""CPU overhead: the Python and built-in calls that one more sequence adds to a step."""

import sys

import pytest

import tiny
from tiltlm import NIWF, PPLM, Grounded, Lookahead, Request, Valence, corpus_from_texts
from tiltlm_engine.text.vocabulary import Vocabulary

HEAD_TARGET, LEXICON = {"head": tiny.head(), "label": "positive"}, tiny.lexicon()[0]
REQUEST_KINDS = {
    "plain": {},
    "biases": {
        "controls": [NIWF(corpus_from_texts([tiny.TEXT], tiny.tokenizer())), Valence("positive", lexicon=LEXICON)]
    },
    "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.3},
    "look-ahead": {"controls": [Lookahead(**HEAD_TARGET, candidates=2)]},
    "pplm": {"controls": [PPLM(**HEAD_TARGET, iterations=1, threshold="dynamic", lexicon=LEXICON)]},
}


def run_with_generate(engine, requests):
    engine.generate(requests)


def run_with_steps(engine, requests):
    for request in requests:
        engine.submit(request)
    tiny.drain(engine)


def count_calls(run, engine, num_requests, steps, fields):
    requests = [Request([5 + i] * 4, max_tokens=steps, ignore_eos=True, seed=i, **fields) for i in range(num_requests)]
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        run(engine, requests)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize(("run", "limit"), [(run_with_generate, 5), (run_with_steps, 20)])
@pytest.mark.parametrize("kind", REQUEST_KINDS)
def test_calls_per_sequence_per_step_are_bounded(kind, run, limit):
    engine, (few, many), (short, long) = tiny.engine(prefix_cache=False), (5, 25), (8, 72)
    count_calls(run, engine, 1, 2, REQUEST_KINDS[kind])
    few_short, few_long = (count_calls(run, engine, few, steps, REQUEST_KINDS[kind]) for steps in (short, long))
    many_short, many_long = (count_calls(run, engine, many, steps, REQUEST_KINDS[kind]) for steps in (short, long))
    marginal_calls = ((many_long - many_short) - (few_long - few_short)) / ((many - few) * (long - short))
    print(f"{kind}, {run.__name__.removeprefix('run_with_')}: {marginal_calls:.1f}")
    assert marginal_calls <= limit


@pytest.mark.parametrize(
    "fields",
    [REQUEST_KINDS["penalties"], {"controls": [Grounded()]}, {"num_beams": 3, "controls": [Grounded()], "stop": "zzz"}],
    ids=["penalties", "grounded", "beams"],
)
def test_a_late_step_costs_no_more_than_an_early_one(fields):
    engine = tiny.engine(prefix_cache=False)
    _, first, second, third = (
        count_calls(run_with_generate, engine, 2, tokens, fields) for tokens in (130, 2, 66, 130)
    )
    assert third - second < 1.1 * (second - first)


def test_a_sequence_with_no_stop_string_or_stream_is_detokenised_once(monkeypatch):
    engine, lengths, decode = tiny.engine(), [], Vocabulary.decode
    monkeypatch.setattr(Vocabulary, "decode", lambda self, ids: lengths.append(len(ids)) or decode(self, ids))
    [completion] = engine.generate("The lake", max_tokens=50, ignore_eos=True, logprobs=1)
    assert lengths == [completion.prompt_tokens, completion.prompt_tokens + 50]  # the first finds where it starts
