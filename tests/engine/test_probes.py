"""Probes, conditional vectors and hidden states, against forward hooks on transformers."""

import contextlib
import functools
import math
import statistics

import pytest
import torch

import tiny
from faults import check_blocks
from scripted import chat_engine, follow_script
from tiltlm import PPLM, Guidance, Lookahead, Probe, Request, RequestError, Steer, Vector
from tiltlm.engine import core_of
from vector_hooks import decoder_layers

MODELS = {"fast": ("llama", {}), "hybrid": ("qwen3_5_text", tiny.QWEN3_5), "general": ("opt", {"ffn_dim": 16})}
WRITTEN, READ, HEAD = tiny.vector(0, (0, 1, 2)), tiny.vector(1, (0, 1, 2)), tiny.head()
FIELDS = {"max_tokens": 12, "logprobs": 0, "ignore_eos": True, "top_k": 0, "seed": 0}
SLOW = pytest.mark.slow
TARGETS = [
    ("fast", "cpu", True),
    ("general", "cpu", True),
    pytest.param("hybrid", "cpu", True, marks=SLOW),
    pytest.param("fast", "cpu", False, marks=SLOW),
    pytest.param("fast", "replayed", False, marks=[*tiny.NEEDS_INTERPRETER, SLOW]),
    pytest.param("fast", "cuda", True, marks=pytest.mark.cuda),
]
each_target = pytest.mark.parametrize(("kind", "device", "native"), TARGETS, indirect=["device"])


@functools.cache
def model_of(kind):
    return tiny.model(MODELS[kind][0], **MODELS[kind][1] | {"num_hidden_layers": 3})


@contextlib.contextmanager
def hooked(model, hook):
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for i, layer in enumerate(decoder_layers(model)):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output, i=i: hook(i, output[0]) and None))
        yield


def reference(model, prompt, output, controls):
    """Returns the output's logprobs, the probes' readings and the vectors' gates. It reruns the text at each token."""
    first, probes = len(prompt) - 1, [x if isinstance(x, Probe) else x.when for x in controls]
    readings, finals, logprobs, gates = [{} for _ in controls], {}, [], [{} for _ in controls]

    def value(k, position):
        probe, known = probes[k], readings[k]
        if probe.label and probe.pool == "prompt":
            return known.get(min(position, first), math.nan)
        span = {"token": (position, position), "mean": (first, position), "prompt": (0, min(position, first))}[
            probe.pool
        ]
        values = [known[i] for i in range(span[0], span[1] + 1) if i in known]
        return sum(values) / len(values) if values else math.nan

    def holds(k, position):
        return (probes[k].above or -math.inf) < value(k, position) < (probes[k].below or math.inf)

    def hook(layer, hidden):
        for k, probe in enumerate(probes):
            if probe and probe.layer == layer:
                direction = probe.vector.directions[layer]
                readings[k].update(enumerate((hidden @ direction / direction.norm()).tolist()))
        for k, control in enumerate(controls):
            for position in range(first, len(hidden)) if isinstance(control, Steer) else ():
                is_below = control.when and (control.when.label or layer < control.when.layer)
                gates[k][position, layer] = not control.when or holds(k, position - bool(is_below))
                if gates[k][position, layer] and position - first in range(*control.tokens or (999,)):
                    hidden[position] += control.strength * control.vector.directions[layer]

    capture = model.get_output_embeddings().register_forward_pre_hook(lambda _, x: finals.update(enumerate(x[0][0])))
    with hooked(model, hook), capture:
        for length in range(max(first, 1), len(prompt) + len(output)):
            logits = model(torch.tensor([(prompt + output)[:length]])).logits[0, -1]
            logprobs += [logits.log_softmax(0)[output[length - len(prompt)]].item()] if length > first else []
            for k, probe in enumerate(probes):
                states = [finals[i] for i in range(0 if probe and probe.pool == "prompt" else first, length)]
                if probe and probe.label and states:
                    readings[k][length - 1] = (
                        (HEAD.weight @ torch.stack(states).mean(0) + HEAD.bias).softmax(0)[1].item()
                    )
    reported = [
        [known[first + i] for i in range(len(output))]
        for known, x in zip(readings, controls, strict=True)
        if isinstance(x, Probe)
    ]
    return logprobs, reported, {gate for known in gates for gate in known.values()}


def assert_matches(model, request, completion):
    """Returns the values that the vectors' conditions took."""
    logprobs, readings, gates = reference(model, list(request.prompt), completion.token_ids, request.controls)
    assert completion.token_logprobs == pytest.approx(logprobs, abs=3e-4)
    assert (completion.readings or []) == [pytest.approx(x, abs=1e-4) for x in readings]
    return gates


def crowd(with_heads):
    kinds = [[Probe(READ, layer=2), Steer(WRITTEN, 0.5), Probe(WRITTEN, layer=0, pool="prompt")], []]
    kinds += [[Steer(WRITTEN, tokens=(2, 5)), Probe(READ, layer=1, pool="mean")]]
    for pool in ("token", "mean", "prompt"):
        kinds += [
            [Steer(WRITTEN, 0.7, when=Probe(READ, layer=layer, pool=pool, **{side: 1e-9}))]
            for layer, side in ((1, "above"), (2, "below"))
        ]
        head = {"head": HEAD, "label": "positive", "pool": pool}
        kinds += [[Probe(**head), Steer(WRITTEN, when=Probe(**head, above=0.5), tokens=(0, 9))]] * with_heads
    text = tiny.random_prompt(60)
    return [
        Request(text[: (1, 18, 60, 33)[i % 4]], controls=x, id=i, **FIELDS | {"seed": i}) for i, x in enumerate(kinds)
    ]


@each_target
def test_readings_and_conditional_vectors_equal_hooks_in_a_crowd_and_after_a_prefix_hit(
    kind, device, native, monkeypatch
):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 40)
    model, requests, gates = model_of(kind), crowd(kind != "general"), set()
    with tiny.c_kernels(native):
        engine = tiny.engine_on(device, model, max_batch=16)
        for _ in range(1 if device == "replayed" else 2):
            for request, completion in zip(requests, engine.generate(requests), strict=True):
                gates |= assert_matches(model, request, completion) if "when=Probe" in repr(request) else set()
                assert_matches(model, request, completion)
    assert gates == {True, False} and (engine.stats().cached_tokens or kind == "general")


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_preemption_forks_and_streams_change_no_reading(async_scheduling):
    model = model_of("fast")
    requests = [Request(x.prompt[:20], controls=x.controls, **FIELDS | {"n": 2, "max_tokens": 40}) for x in crowd(True)]
    engine = tiny.engine_on("cpu", model, cache_memory=12 * tiny.BLOCK_BYTES)
    core_of(engine).async_scheduling, roomy = async_scheduling, tiny.engine_on("cpu", model, prefix_cache=False)
    for got, expected in zip(engine.generate(requests), roomy.generate(requests), strict=True):
        assert got.token_ids == expected.token_ids
        assert (got.readings or []) == [pytest.approx(x, abs=1e-4) for x in expected.readings or []]
    assert engine.stats().preemptions
    check_blocks(engine)
    assert_matches(model, requests[3], roomy.generate(requests[3])[1])
    chunks = list(engine.stream(crowd(False)[0]))
    assert [sum((chunk.readings[k] for chunk in chunks), []) for k in (0, 1)] == chunks[-1].completion.readings


@pytest.mark.parametrize("kind", ["fast", "general"])
@pytest.mark.parametrize("pool", ["token", "mean", "prompt"])
def test_a_probe_ends_a_sample_before_the_token_whose_reading_crosses(kind, pool):
    engine, prompt, fields = tiny.engine_on("cpu", model_of(kind)), tiny.random_prompt(9), FIELDS | {"max_tokens": 30}
    [whole] = engine.generate(prompt, controls=[Probe(READ, layer=1)], **fields)
    direction, readings = READ.directions[1] / READ.directions[1].norm(), torch.tensor(whole.readings[0])
    of_prompt = (engine.hidden_states([prompt], [1], "mean")[0] @ direction).expand(30)
    values = {"token": readings, "mean": readings.cumsum(0) / torch.arange(1, 31), "prompt": of_prompt}[pool]
    side, crossing = ("above", int(values.argmax())) if values.argmax() else ("below", int(values.argmin()))
    for margin, length in ((1e-3, crossing), (-1e-3, 30)):
        threshold = float(values[crossing]) + (-margin if side == "above" else margin)
        request = Request(prompt, controls=[Probe(READ, layer=1, pool=pool, stop=True, **{side: threshold})], **fields)
        chunks, [completion] = list(engine.stream(request)), engine.generate(request)
        assert completion.token_ids == whole.token_ids[:length] == [x for chunk in chunks for x in chunk.token_ids]
        assert completion.finish_reason == ("length" if length == 30 else "content_filter") == chunks[-1].finish_reason
        assert len(completion.readings[0]) == len(completion.token_logprobs) == length
        assert completion.text == "".join(chunk.text for chunk in chunks)
    assert crossing or pool == "prompt"


@pytest.mark.parametrize(
    "control",
    [Lookahead(head=HEAD, label=1, candidates=3), PPLM(head=HEAD, label=1, iterations=1), Guidance("A cipher")],
    ids=["look-ahead", "pplm", "guidance"],
)
def test_a_controls_own_passes_leave_the_readings_alone(control):
    model, prompt = model_of("fast"), tiny.random_prompt(20)
    controls = [Probe(READ, layer=2), Steer(WRITTEN, when=Probe(READ, layer=1, pool="mean", above=1e-9))]
    [completion] = tiny.engine_on("cpu", model).generate(prompt, controls=[control, *controls], **FIELDS | {"top_k": 3})
    assert completion.readings[0] == pytest.approx(
        reference(model, prompt, completion.token_ids, controls)[1][0], abs=1e-4
    )


@pytest.mark.parametrize("kind", ["fast", "general"])
def test_each_beam_has_its_own_condition(kind):
    model, prompt = model_of(kind), tiny.random_prompt(20)
    [plain] = tiny.engine_on("cpu", model).generate(prompt, controls=[Probe(READ, layer=1)], **FIELDS)
    controls = [Steer(WRITTEN, 0.4, when=Probe(READ, layer=1, above=statistics.mean(plain.readings[0])))]
    request = Request(prompt, controls=controls, num_beams=4, n=4, max_tokens=8, logprobs=0, ignore_eos=True)
    gates = [assert_matches(model, request, x) for x in tiny.engine_on("cpu", model).generate(request)]
    assert set().union(*gates) == {True, False}


@pytest.mark.parametrize("pool", ["token", "prompt"])
def test_prompts_that_probes_read_are_prefilled_together(pool):
    engine, steps = tiny.engine_on("cpu", model_of("fast")), 0
    controls = [Steer(WRITTEN, when=Probe(READ, layer=2, pool=pool, above=0.0))]
    for seed in range(20):
        engine.submit(Request(tiny.random_prompt(8, seed), controls=controls, **FIELDS))
    while engine.has_work:
        steps += 1
        engine.step()
    assert steps == FIELDS["max_tokens"] + 1  # the prompts' last tokens take a step of their own


def test_a_probe_reads_every_part_of_a_chat_reply():
    engine = follow_script(chat_engine("hermes"), lambda prompt: "<think>The lake</think>The road")
    messages, probe = [{"role": "user", "content": "Hello"}], Probe(tiny.vector(1), layer=0)
    [reply] = engine.generate(messages=messages, controls=[Steer(tiny.vector(0, (1,))), probe], seed=0)
    [states] = engine.hidden_states([engine.tokenizer.encode(reply.prompt) + reply.token_ids[:-1]], layers=[0])
    expected = states[0, reply.prompt_tokens - 1 :] @ torch.nn.functional.normalize(probe.vector.directions[0], dim=0)
    assert reply.reasoning and reply.readings[0] == pytest.approx(expected.tolist(), abs=1e-4)


@each_target
def test_hidden_states_equal_hooks(kind, device, native, monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 24)
    model, text, expected = model_of(kind), tiny.random_prompt(70), {}
    with hooked(model, lambda layer, hidden: expected.update({layer: hidden.clone()})):
        model(torch.tensor([text]))
    with tiny.c_kernels(native):
        engine, lengths = tiny.engine_on(device, model, max_batch=4), [70, 1, 33, 70, 16, 2]
        engine.submit(Request(text[:40], controls=[Steer(WRITTEN)], **FIELDS))  # it shares their steps
        for pool, pooled in ((None, lambda x: x), ("mean", lambda x: x.mean(1)), ("last", lambda x: x[:, -1])):
            results = engine.hidden_states([text[:length] for length in lengths], layers=[-1, 0], pool=pool)
            for states, length in zip(results, lengths, strict=True):
                wanted = pooled(torch.stack([expected[2], expected[0]])[:, :length])
                torch.testing.assert_close(states, wanted, rtol=1e-5, atol=1e-4)
    assert engine.stats().cached_tokens or kind == "general"
    assert not results[0].is_inference() and engine.hidden_states(["The lake"], pool="last")[0].shape == (3, 32)


def test_hidden_states_survive_preemption(monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 2)
    engine = tiny.engine_on("cpu", model_of("fast"), cache_memory=8 * 3 * tiny.BLOCK_BYTES // 4)
    text = tiny.random_prompt(90)
    engine.submit(Request([5], **FIELDS | {"max_tokens": 100}))
    [states], [expected] = (x.hidden_states([text]) for x in (engine, tiny.engine_on("cpu", model_of("fast"))))
    torch.testing.assert_close(states, expected, rtol=1e-5, atol=1e-4)
    assert engine.stats().preemptions


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Probe(), "either a vector"),
        (lambda: Probe(READ), "needs a layer"),
        (lambda: Probe(READ, layer=3), "blocks end at 2"),
        (lambda: Probe(tiny.vector(0, (0, 1)), layer=2), "no direction for block 2"),
        (lambda: Probe(Vector({0: torch.zeros(32)})), "all zeros"),
        (lambda: Probe(Vector({0: torch.ones(31)})), "width 31"),
        (lambda: Probe(READ, layer=0, stop=True), "needs a threshold"),
        (lambda: Probe(READ, layer=0, above=2, below=1), "no reading is both"),
        (lambda: Steer(WRITTEN, when=Probe(READ, layer=0)), "needs a threshold"),
        (lambda: Steer(WRITTEN, when={"vector": READ, "layer": 0, "abve": 1}), "did you mean 'above'"),
        (lambda: Steer(WRITTEN, tokens=(3, 3)), "a greater end"),
        (lambda: Steer(WRITTEN, tokens=(0, 3), positions="all"), "cannot be"),
    ],
)
def test_mistakes_are_refused_with_their_cause(make, message):
    with pytest.raises(RequestError, match=message):
        tiny.engine_on("cpu", model_of("fast")).generate("A", controls=[make()])


def test_too_many_hidden_states_are_refused_before_any_runs(monkeypatch):
    monkeypatch.setattr("tiltlm.engine.MAX_STATES_BYTES", 10_000)
    engine = tiny.engine_on("cpu", model_of("fast"))
    for arguments, message in [
        (([[5] * 30],), "the limit is 10,000"),
        (("text",), "a list of texts"),
        ((["A"], [3]), "end at 2"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.hidden_states(*arguments)
    assert not engine.stats().prompt_tokens and engine.hidden_states([[5] * 30], pool="mean")
