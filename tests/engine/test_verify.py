"""Tests of `Verify` with a function or a head as its judge."""

import math
import threading
from dataclasses import replace

import pytest
import torch

import tiny
from scripted import scripted_engine
from tiltlm import Lookahead, Request, RequestError, Steer, Valence, Verify
from tiltlm.engine import core_of, iter_completions
from tiltlm_engine.requests.request import ServingLimits

FIELDS = {"seed": 3, "max_tokens": 6, "min_tokens": 6}
CHAT = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "ring", "parameters": {"type": "object"}}}


def checksum(text):
    """A score from 0 to 1 that looks random."""
    return sum(text.encode()) % 101 / 100


class Recorder:
    def __init__(self, judge=checksum):
        self.judge, self.texts = judge, []

    def __call__(self, text):
        self.texts.append(text)
        return self.judge(text)


class Gate(Recorder):
    """A judge that waits until it is opened."""

    def __init__(self):
        super().__init__(lambda text: self.opened.wait(60))
        self.opened = threading.Event()


def head_probability(hf_model, head, text, index):
    ids = torch.tensor([[0, *tiny.tokenizer().encode(text)]])
    with torch.no_grad():
        mean = hf_model.base_model(ids).last_hidden_state[0].double().mean(0)
    return float((head.weight.double() @ mean + head.bias).softmax(0)[index])


def test_the_first_attempt_that_passes_is_returned_and_else_the_best(engine):
    [best] = engine.generate("The lake", controls=[Verify(judge := Recorder(), min_score=2, attempts=12)], **FIELDS)
    scores = list(map(checksum, judge.texts))
    assert len(set(judge.texts)) == best.attempts == 12 and best.verified is False
    assert (best.verify_score, "The lake" + best.text) == (max(scores), judge.texts[scores.index(max(scores))])
    [plain] = engine.generate("The lake", **FIELDS)
    assert judge.texts[0] == "The lake" + plain.text and "verified" not in plain.to_dict()

    first = next(i for i, score in enumerate(scores) if score > scores[0])
    [passed] = engine.generate("The lake", controls=[Verify(checksum, min_score=scores[first], attempts=12)], **FIELDS)
    assert (passed.verified, passed.attempts, passed.seed) == (True, first + 1, 3)
    assert "The lake" + passed.text == judge.texts[first]


@pytest.mark.parametrize(("family",), tiny.slow_except([0], [("gpt2",), ("llama",), ("qwen3.5",)]))
def test_a_head_reads_the_unsteered_text_whatever_steered_it(family):
    family, settings = tiny.RECENT_FAMILIES.get(family, (family, {}))
    hf_model, head, prompt = tiny.model(family, **settings), tiny.head(), tiny.TEXT[:150]
    engine = tiny.engine_for(hf_model)
    controls = [Steer(tiny.vector(), 2, positions="all"), Verify(head=head, label="negative", min_score=1, attempts=3)]
    for sample in engine.generate(prompt, n=3, controls=controls, **FIELDS):
        assert sample.verify_score == pytest.approx(head_probability(hf_model, head, prompt + sample.text, 0), abs=1e-4)
    [reply] = engine.generate(messages=CHAT, controls=[replace(controls[1], avoid=True)], **FIELDS)
    assert reply.verify_score == pytest.approx(head_probability(hf_model, head, reply.text, 1), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "replayed"], indirect=True)
def test_a_head_reads_an_output_that_fills_the_context_and_runs_in_replayed_steps(device):
    hf_model, head = tiny.model(max_position_embeddings=32), tiny.head()
    fields = FIELDS | {"controls": [Verify(head=head, label=1, min_score=1, attempts=2)], "n": 2}
    samples = tiny.engine_on(device, hf_model).generate([tiny.random_prompt(26), [5, 6]], **fields)
    assert [(x.attempts, x.error) for x in samples] == [(2, None)] * 4
    for x in samples[2:]:
        assert x.verify_score == pytest.approx(head_probability(hf_model, head, x.prompt + x.text, 1), abs=1e-3)


@pytest.mark.parametrize(("family",), tiny.slow_except([0], [("gpt2",), ("opt",)]))
def test_results_do_not_depend_on_neighbours_preemption_or_restarts(family):
    judges = [Verify(checksum, attempts=4), Verify(head=tiny.head(), label=0, attempts=3)][: 1 + (family == "gpt2")]
    fields = FIELDS | {"n": 2, "max_tokens": 40}
    requests = [Request(tiny.TEXT[: 9 * i], id=i, controls=[judges[i % len(judges)]], **fields) for i in range(1, 5)]
    engine = tiny.engine(family)
    alone = [sample for request in requests for sample in engine.generate(request)]
    assert len({sample.attempts for sample in alone}) > 1 and len({sample.text for sample in alone}) == len(alone)

    block_bytes = core_of(engine).runner.kv_cache.block_bytes if engine.fast_path else 1 << 20
    crowded, chunks = tiny.engine(family, cache_memory=8 * block_bytes, prefix_cache=False), []
    handles = list(map(crowded.submit, requests))
    for step in range(10**6):
        chunks += crowded.step()
        if step in (25, 60):
            core_of(crowded).restart()
        if not crowded.has_work:
            break
    chunks.sort(key=lambda chunk: (handles.index(chunk.handle), chunk.index))
    assert [(x.text, x.token_ids) for x in chunks] == [(x.text, x.token_ids) for x in alone]  # and none is dropped text
    assert [x.completion.attempts for x in chunks] == [x.attempts for x in alone]
    assert (crowded.stats().preemptions or not engine.fast_path) and not crowded.stats().cache_bytes_used


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_attempts_and_a_heads_readings_share_the_prompts_blocks(prefix_cache):
    engine, verify = tiny.engine(prefix_cache=prefix_cache), Verify(head=tiny.head(), label=0, min_score=1, attempts=4)
    [sample] = engine.generate(tiny.TEXT[:400] * 3, controls=[Steer(tiny.vector()), replace(verify, boost=1)], **FIELDS)
    assert (sample.attempts, sample.cached_tokens) == (4, 0) and sample.prompt_tokens > 200
    assert engine.stats().prompt_tokens < 2 * sample.prompt_tokens + 8 * 32  # once to write, and once for the head
    assert engine.stats().generated_tokens == 4 * 6


def test_each_new_attempt_steers_harder_up_to_twice_the_strength(engine):
    def first_logprobs(factor, *verify):
        steering = [Steer(tiny.vector(), 0.3 * factor), Valence("positive", lexicon=tiny.lexicon()[0], strength=factor)]
        [sample] = engine.generate("The lake", controls=[*steering, *verify], logprobs=5, **FIELDS)
        return [logprob for _, logprob in sample.logprobs[0]]

    for attempt, boost, factor in [(3, 0.25, 1.5), (4, 0.5, 2), (3, None, 1)]:
        judge = Recorder(lambda text, attempt=attempt: len(judge.texts) == attempt)  # noqa: B023
        assert first_logprobs(1, Verify(judge, boost=boost)) == pytest.approx(first_logprobs(factor), abs=1e-4)


def test_the_label_is_the_requests_own_and_only_its_sentiment_is_boosted(engine):
    def resolved(*controls, **fields):
        verify = Verify(head=tiny.head(("Negative", "Positive", "odd")), **fields)
        verification = core_of(engine).prepare(Request("A", controls=[*controls, verify])).verification
        return verification.judge.label, verification.boost > 0

    assert resolved(Valence("negative")) == ("Negative", True)
    assert resolved(Valence("negative"), label="odd") == ("odd", False)
    assert resolved(Lookahead(head=tiny.head(("even", "odd")), label=1)) == ("odd", False)
    with pytest.raises(RequestError, match="needs a label.*Negative, Positive, odd"):
        resolved()
    with pytest.raises(RequestError, match="no label 'even'"):
        resolved(Lookahead(head=tiny.head(("even", "odd")), label=0))


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"num_beams": 3, "n": 2}, {"unique_first_token": True, "n": 3}], ids=str
)
def test_what_cannot_be_drawn_again_is_judged_once(engine, fields):
    samples = engine.generate("The lake", controls=[Verify(checksum, min_score=2)], **FIELDS | fields)
    expected = engine.generate("The lake", **FIELDS | fields)
    verdicts = [{"verified": False, "attempts": 1, "verify_score": checksum("The lake" + x.text)} for x in expected]
    assert samples == [replace(x, **verdict) for x, verdict in zip(expected, verdicts, strict=True)]


def test_what_the_judge_reads(engine):
    def read(verify_fields=None, **fields):
        controls = [Verify(judge := Recorder(), attempts=1, **verify_fields or {})]
        [sample] = engine.generate(controls=controls, **FIELDS | fields)
        return judge.texts[0].replace(sample.text, "OUTPUT")

    begun = [*CHAT, {"role": "assistant", "content": "Well,"}]
    assert read(prompt=[0, *tiny.tokenizer().encode("The lake")]) == "The lakeOUTPUT"
    assert read({"with_prompt": False}, prompt="The lake") == read(messages=CHAT) == "OUTPUT"
    assert read({"with_prompt": True}, messages=CHAT) == "Hello\nOUTPUT"
    assert read(messages=begun) == "Well,OUTPUT"


@pytest.mark.slow
def test_an_encoder_decoders_output_is_judged_alone():
    engine = tiny.engine_for(tiny.seq2seq("bart"))
    [sample] = engine.generate("The lake", controls=[Verify(judge := Recorder(), min_score=2)], temperature=1, **FIELDS)
    assert sample.text in judge.texts and sample.attempts == Verify.attempts


def test_reasoning_is_not_judged_an_empty_answer_fails_and_a_tool_call_is_returned():
    call = '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>'
    replies = {"Hello": "<think>Hm.</think>Yes.", "Think": "<think>Hm.</think>", "Call": call}
    engine = scripted_engine("hermes", lambda prompt: next(replies[x] for x in replies if x in prompt))
    fields = {"controls": [Verify(judge := Recorder(bool), attempts=2)], "tools": [TOOL], "max_tokens": 60}
    samples = engine.generate([Request(messages=[{"role": "user", "content": x}], **fields) for x in replies])
    verdicts = [(x.verified, x.verify_score, x.attempts, bool(x.tool_calls)) for x in samples]
    assert verdicts == [(True, 1, 1, False), (False, None, 2, False), (None, None, 1, True)]
    assert judge.texts == ["Yes."] and samples[0].reasoning == "Hm."


def test_a_stuck_judge_delays_no_other_request_and_cancelling_shows_no_text(engine):
    handle = engine.submit(Request("The lake", n=3, controls=[Verify(gate := Gate())], **FIELDS))
    while not gate.texts:
        assert not engine.step()
    assert engine.generate("The key", controls=[Verify(bool)], **FIELDS)[0].verified
    engine.cancel(handle)
    chunks = tiny.drain(engine)
    assert [(x.index, x.finish_reason, x.text, x.token_ids) for x in chunks] == [
        (i, "cancelled", "", []) for i in range(3)
    ]
    gate.opened.set()
    assert engine.generate("The key", controls=[Verify(gate)], **FIELDS)[0].verified
    assert len(gate.texts) == 2  # the cancelled request's other two were never judged


@pytest.mark.parametrize("steps", [0, 3, 6, 7, 9])
def test_cancelling_at_any_stage_frees_everything(engine, steps):
    handle = engine.submit(Request("The", n=2, controls=[Verify(head=tiny.head(), label=0, min_score=1)], **FIELDS))
    assert not any(engine.step() for _ in range(steps))
    engine.cancel(handle)
    assert [(x.finish_reason, x.completion.text, x.completion.verified) for x in engine.step()] == [
        ("cancelled", "", False)
    ] * 2
    assert not (engine.has_work or engine.stats().cache_bytes_used)


def test_input_is_not_read_far_ahead_of_a_slow_judge():
    engine, gate, read = tiny.engine(max_batch=4), Gate(), []
    requests = (read.append(i) or Request("A", max_tokens=2, seed=3, controls=[Verify(gate)]) for i in range(100))
    core, step, steps = core_of(engine), core_of(engine).step, iter(range(20))
    core.step = lambda: step() if next(steps, None) is not None else (gate.opened.set(), step())
    next(iter_completions(engine, requests))
    assert len(read) <= 16


def test_a_judge_may_generate_with_the_same_engine(engine):
    def ask(text):
        return checksum(engine.generate(text, controls=[Verify(bool)], **FIELDS)[0].text)

    samples = engine.generate("The lake", n=2, controls=[Verify(ask, attempts=2)], **FIELDS)
    assert [x.verify_score for x in samples] == [ask("The lake" + x.text) for x in samples]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 1 / 0, "judge raised ZeroDivisionError"),
        (exit, "SystemExit"),
        (str, "not ''"),
        (lambda: math.nan, "nan"),
    ],
)
def test_a_faulty_function_fails_only_its_request(engine, result, message):
    verify = Verify(lambda text: result() if text.startswith("Bad") else torch.tensor(True))
    bad, *good = engine.generate(["Bad", "Good"], n=2, controls=[verify], **FIELDS)
    assert message in bad.error.message and bad.error.code == "control_failed"
    assert [x.verified for x in good] == [True, True] and not engine.has_work


def test_max_work_bounds_every_attempt_and_reading():
    engine, verify = tiny.engine(), Verify(head=tiny.head(), label=0, min_score=1, attempts=5)
    request = Request(tiny.TEXT[:100], n=2, controls=[verify], **FIELDS)
    engine.generate(request)
    used = engine.stats().prompt_tokens + engine.stats().generated_tokens
    assert used <= core_of(engine).prepare(request, ServingLimits()).work < 3 * used


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"attempts": 65}, "attempts"),
        ({"attempts": 0}, "attempts"),
        ({"function": "os.system"}, "function"),
        ({"function": bool, "head": "x"}, "head"),
        ({"function": bool, "label": "x"}, "label"),
        ({"classifier": 3}, "classifier"),
        ({"min_score": 90}, "min_score"),
        ({"avoid": True}, "label"),
    ],
)
def test_bad_settings_are_refused(fields, field):
    with pytest.raises(RequestError) as refused:
        Request("A", controls=[{"type": "verify", **fields}])
    assert refused.value.field == field


def test_a_request_takes_one_judge():
    with pytest.raises(RequestError, match="one Verify"):
        Request("A", controls=[Verify(bool), Verify(bool)])
