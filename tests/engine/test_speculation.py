"""Speculative decoding, against plain decoding of the same requests."""

import dataclasses
import functools
import random
from collections import Counter

import pytest

import tiny
from faults import check_blocks, fill_free_blocks_with_nan, inject_fault
from graph_helpers import graph_devices, graphs_of, make_request, small_engine
from scripted import scripted_engine
from tiltlm import Ban, Constraint, Guidance, LogitBias, Probe, Request, Steer, Valence
from tiltlm.engine import core_of
from tiltlm_engine.runners import model_runner
from tiltlm_engine.scheduler import ngram_proposer
from tiltlm_engine.scheduler.ngram_proposer import MAX_NGRAM, NgramProposer
from tiltlm_engine.scheduler.speculation import StepCosts

EAGER = StepCosts(base=1, token=0.03, context_read=0, context_token=0, verification=0, max_rows=4, max_tokens=8)
FAVOURED = tiny.tokenizer().encode(" lake road key")
FEW_TOKENS = LogitBias(dict.fromkeys(FAVOURED, 9))  # so that a random model repeats itself, though not always
READ = tiny.vector(3)
CONTROLS = [
    Valence("positive", lexicon=tiny.lexicon()[0], strength=3),
    LogitBias({FAVOURED[0]: 3, 40: 12}, once=True),
    Steer(tiny.vector(0), strength=0.5),
    Steer(tiny.vector(1), tokens=(5, 21)),
    Steer(tiny.vector(2), mode="ablate"),
    Steer(tiny.vector(0), when=Probe(READ, layer=1, pool="prompt", above=0.0)),
    Ban(phrases=["lake lake road"]),
    Constraint(regex="( lake| road| key| a){9,}"),
    tiny.NoTokenTwice(),
]
NEVER_DRAFT = [
    {"controls": [Steer(tiny.vector(0), when=Probe(READ, layer=1, pool="token", above=0.0))]},
    {"controls": [Steer(tiny.vector(0), when=Probe(READ, layer=0, pool="mean", above=0.0))]},
    {"controls": [Probe(READ, layer=1, pool="prompt"), Probe(head=tiny.head(), label="positive")]},
    {"controls": [Guidance("a b")]},
    {"num_beams": 2, "temperature": 0, "n": 1},
]
FIELDS = [
    {"temperature": 0},
    {"temperature": 0.5, "top_p": 0.9},
    {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.05},
    {"dry_multiplier": 0.2, "dry_allowed_length": 4},
    {"logprobs": 2},
    {"lift": True},
    {"stop": " key key key key"},
    {"stop_token_ids": [FAVOURED[1]], "min_tokens": 12},
    {"n": 2},
]


@pytest.fixture(autouse=True)
def cheap_verification(monkeypatch):
    """A tiny model's pass costs too little for speculation to pay, so the scheduler is told otherwise."""
    monkeypatch.setattr(model_runner, "estimate_costs", lambda model, cache: EAGER)


def make_engine(family, **options):
    name, settings = tiny.RECENT_FAMILIES.get(family, (family, {}))
    return tiny.engine_for(tiny.model(name, **settings), **{"cache_memory": 200 * tiny.BLOCK_BYTES} | options)


plain_engine = functools.cache(lambda family: make_engine(family, speculate=False, prefix_cache=False))


def random_request(rng):
    fields = {"seed": rng.randrange(99), "max_tokens": rng.choice([15, 33, 50])}
    for extra in rng.sample(FIELDS, rng.randrange(4)):
        fields |= extra
    fields |= {"controls": rng.sample(CONTROLS, rng.randrange(3))} | (
        rng.choice(NEVER_DRAFT) if rng.random() < 0.15 else {}
    )
    if all(control in fields["controls"] for control in CONTROLS[-2:]):  # together they can rule out every token
        fields["controls"].remove(CONTROLS[-1])
    if "num_beams" in fields:
        fields = {name: fields[name] for name in ("seed", "max_tokens", "num_beams", "controls")}
    prompt = tiny.random_prompt(rng.randrange(1, 24), rng.randrange(3)) + rng.choices(FAVOURED, k=rng.randrange(9))
    return Request(prompt, **fields | {"controls": [FEW_TOKENS, *fields["controls"]]})


def assert_same(actual, expected):
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
        assert not ours.error and ours.token_logprobs == pytest.approx(plain.token_logprobs, abs=1e-3)
        assert ours.token_lifts == pytest.approx(plain.token_lifts, abs=1e-3)
        for readings, plain_readings in zip(ours.readings or (), plain.readings or (), strict=True):
            assert readings == pytest.approx(plain_readings, abs=1e-3)


def assert_both_outcomes(engine, least):
    stats = engine.stats()
    assert least <= stats.accepted_tokens <= stats.drafted_tokens - least


def run_streamed(engine, requests):
    """Returns the completions, after checking the blocks at each step and that the chunks add up to them."""
    handles, chunks = [*map(engine.submit, requests)], []
    while engine.has_work:
        chunks += engine.step()
        check_blocks(engine)
        fill_free_blocks_with_nan(engine)
    lasts = sorted((x for x in chunks if x.completion), key=lambda x: (handles.index(x.handle), x.index))
    for last in lasts:
        own = [x for x in chunks if (x.handle, x.index) == (last.handle, last.index)]
        assert own[-1] is last and "".join(x.text for x in own) == last.completion.text
        assert [token for x in own for token in x.token_ids] == last.completion.token_ids
    return [x.completion for x in lasts]


@pytest.mark.parametrize(
    ("family", "async_scheduling", "rounds"),
    [
        *((family, i % 2 == 1, 8) for i, family in enumerate(["llama", "gpt2", "gemma 4 small", "longrope"])),
        *(pytest.param(x, y, 40, marks=pytest.mark.slow) for x in ("gpt-oss", "longrope") for y in (False, True)),
    ],
)
def test_any_mix_of_controls_gives_the_tokens_of_plain_decoding(family, async_scheduling, rounds):
    rng, engine = random.Random(family), make_engine(family)
    core_of(engine).async_scheduling = async_scheduling
    for _ in range(rounds):
        requests = [random_request(rng) for _ in range(rng.randrange(1, 4))]
        actual = run_streamed(engine, requests) if rng.random() < 0.5 else engine.generate(requests)
        assert_same(actual, plain_engine(family).generate(requests))
    assert_both_outcomes(engine, 20)
    assert plain_engine(family).stats().drafted_tokens == 0


@pytest.mark.parametrize("fields", [{"controls": [x]} for x in CONTROLS[:-1]] + FIELDS[:5] + FIELDS[6:])
def test_each_control_and_field_holds_while_tokens_are_accepted(fields):
    fields = fields | {"controls": [FEW_TOKENS, *fields.get("controls", ())]}
    requests = [Request(FAVOURED * 3, max_tokens=40, seed=seed, **fields) for seed in range(2)]
    assert_same((engine := make_engine("llama")).generate(requests), plain_engine("llama").generate(requests))
    assert_both_outcomes(engine, 1)


@pytest.mark.parametrize(("family", "fields"), [*(("llama", x) for x in NEVER_DRAFT), ("qwen3.5", {})])
def test_a_sequence_whose_state_cannot_be_taken_back_gets_no_drafts(family, fields):
    fields = fields | {"controls": [FEW_TOKENS, *fields.get("controls", ())]}
    [completion] = (engine := make_engine(family)).generate(FAVOURED * 3, max_tokens=12, seed=0, **fields)
    assert len(completion.token_ids) == 12 and engine.stats().drafted_tokens == 0


def test_preempted_sequences_resume_with_the_same_tokens():
    rng, engine = random.Random(1), make_engine("gpt2", cache_memory=10 * tiny.BLOCK_BYTES, max_batch=4)
    requests = [dataclasses.replace(random_request(rng), max_tokens=50) for _ in range(10)]
    assert_same(run_streamed(engine, requests), plain_engine("gpt2").generate(requests))
    assert_both_outcomes(engine, 10)
    assert engine.stats().preemptions


@pytest.mark.parametrize("family", ["llama", "gemma 4 small"])
def test_the_prefix_cache_has_only_accepted_tokens(family):
    engine, fields = make_engine(family), {"controls": [FEW_TOKENS], "seed": 0, "logprobs": 3}
    for length in range(12, 20):  # the output ends at each side of a block's edge
        [first] = engine.generate(prompt := tiny.random_prompt(length), max_tokens=34, **fields)
        turn = Request(prompt + first.token_ids + [7], max_tokens=2, **fields)
        assert_same(actual := engine.generate(turn), plain_engine(family).generate(turn))
        assert actual[0].cached_tokens == (length + 33) // 16 * 16
    assert_both_outcomes(engine, 20)


def test_a_fault_between_two_accepted_tokens_loses_none():
    engine, rng, request = make_engine("llama"), random.Random(0), Request(FAVOURED * 3, controls=[FEW_TOKENS], seed=0)
    faults, counts = Counter(), [0]

    def fault(rows):
        has_accepted, counts[0] = engine.stats().accepted_tokens > counts[0], engine.stats().accepted_tokens
        if has_accepted and rng.random() < 0.6:
            faults["raised"] += 1
            raise ZeroDivisionError

    with inject_fault(engine, fault):
        assert_same(engine.generate(request), plain_engine("llama").generate(request))
    assert faults["raised"] > 1


def test_a_chat_reply_changes_its_phase_within_a_draft():
    reply = "<think>The lake is calm. The lake is calm.</think>The lake is calm. The lake is calm."
    fields = {"messages": [{"role": "user", "content": reply}], "controls": [Steer(tiny.vector())], "logprobs": 1}
    engine, plain = (scripted_engine("hermes", lambda prompt: reply, speculate=x) for x in (True, False))
    [actual], [expected] = (x.generate(max_tokens=99, seed=0, **fields) for x in (engine, plain))
    assert_same([actual], [expected])
    assert actual.reasoning == actual.text == "The lake is calm. The lake is calm."
    assert_both_outcomes(engine, 1)


@graph_devices
def test_verification_is_replayed_between_whole_step_graphs(device):
    engine, steered = small_engine(device), make_request(5, 12, FEW_TOKENS, Steer(tiny.vector(layers=[0])))
    requests = [steered, make_request(9, 10, FEW_TOKENS, frequency_penalty=0.1)]
    assert_same(engine.generate(requests), small_engine("cpu", speculate=False).generate(requests))
    assert_both_outcomes(engine, 1)
    captures = Counter(event.name for event in graphs_of(engine).events)
    assert captures["a prefill pass"] == 1 and captures["a whole step"]  # the prompts' bucket serves every draft


def test_drafting_backs_off_when_guesses_miss_or_the_batch_is_large(monkeypatch):
    monkeypatch.setattr(model_runner, "estimate_costs", lambda model, cache: dataclasses.replace(EAGER, token=0.25))
    engine, counting = make_engine("llama"), tuple(range(5, 15)) * 20

    def drafted(tokens, n=1):
        before = engine.stats().drafted_tokens
        engine.generate([5], controls=[tiny.ForceTokens(tuple(tokens))], max_tokens=len(tokens), n=n)
        return engine.stats().drafted_tokens - before

    assert drafted(counting) > 150
    assert drafted(random.Random(0).choices(range(5, 15), k=200)) < 70
    monkeypatch.setattr(ngram_proposer.NgramProposer, "__init__", None)  # a large batch must not even look
    assert drafted(counting[:30], n=5) == 0


def test_the_proposer_continues_an_occurrence_of_the_longest_suffix():
    rng = random.Random(0)
    for _ in range(30):
        alphabet = rng.sample([0, 7, 255, 256, 0xD800, 65_535, 65_536, 262_143], rng.randrange(1, 6))
        proposer = NgramProposer(tokens := rng.choices(alphabet, k=rng.randrange(1, 20)))
        for token in rng.choices(alphabet, k=40):
            matches = {
                length: [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
                for length in range(1, MAX_NGRAM + 1)
            }
            ends = next((x for x in reversed(matches.values()) if x), [])
            if matches[2] and not proposer._resumes:
                assert proposer.chances(1, 0) and proposer.propose(5) in [(tokens[end:] * 5)[:5] for end in ends]
            assert len(proposer.propose(count := len(proposer.chances(5, 0)))) == count
            proposer.append(token), tokens.append(token)


@pytest.mark.parametrize(
    ("change", "resumed"), [([9], [5, 6]), ([9, 8, 5], [6, 7])], ids=["a substitution", "a phrase"]
)
def test_the_proposer_resumes_a_copy_where_it_left_off(change, resumed):
    proposer = NgramProposer([1, 2, 3, 4, 0, 5, 6, 7, *range(20, 40), 5, 11, 12])
    for token in [1, 2, 3, 4, *change]:
        proposer.append(token)
    assert proposer.propose(2) == resumed


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"weights": "int8"}], ids=str)
def test_on_a_cpu_verification_changes_no_bit_and_has_a_tape_for_each_length(options):
    engine, plain = (make_engine("llama", speculate=x, **options) for x in (True, False))
    requests = [Request(FAVOURED, controls=[FEW_TOKENS], max_tokens=30 + 9 * i, seed=i, logprobs=2) for i in range(3)]
    assert engine.generate(requests) == plain.generate(requests)
    assert_both_outcomes(engine, 5)
    tapes = [x for x in graphs_of(engine).events if x.name == "a verification pass"]
    assert 0 < len(tapes) < EAGER.max_tokens and not any(x.failure for x in tapes)
