"""A prompt's log-probabilities, against transformers."""

import pytest
import torch

import tiny
from tiltlm import PPLM, Engine, LogitBias, Lookahead, Request, RequestError, Steer
from tiltlm_engine.models.layers import LMHead
from vector_hooks import blocks, hooked


@torch.no_grad()
def assert_scored(model, prompt, sample):
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert sample.prompt_token_ids == prompt and sample.prompt_logprobs[0] is sample.prompt_top_logprobs[0] is None
    assert sample.prompt_logprobs[1:] == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=3e-4)
    for best, own in zip(sample.prompt_top_logprobs[1:], expected, strict=True):
        assert [value for _, value in best] == pytest.approx(own.topk(2).values.tolist(), abs=3e-4)
        assert best[0][1] == pytest.approx(float(own[best[0][0]]), abs=3e-4)


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("opt", {}), ("cohere", {"logit_scale": 0.3})])
def test_any_length_in_one_batch_whatever_is_cached(family, settings):
    model = tiny.model(family, **settings)
    engine, prompts = (
        Engine.from_model(model, tiny.tokenizer()),
        list(map(tiny.random_prompt, (1, 2, 16, 17, 513, 700))),
    )
    plain = engine.generate(prompts, n=3, max_tokens=2, seed=0)
    for most in (2, 0):
        scored = engine.generate(prompts, n=3, max_tokens=most, seed=0, prompt_logprobs=2)
        assert [x.token_ids for x in scored] == [x.token_ids[:most] for x in plain]
        for sample in scored:
            assert_scored(model, prompts[sample.id], sample)


@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_on_the_triton_kernels(device):
    [sample] = tiny.on(device, tiny.model()).generate(tiny.random_prompt(20), max_tokens=0, prompt_logprobs=2)
    assert_scored(tiny.model(), tiny.random_prompt(20), sample)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_no_control_on_the_output_changes_them(family):
    model, prompt, aim = tiny.model(family), tiny.random_prompt(40), {"head": tiny.head(), "label": 1}
    engine = Engine.from_model(model, tiny.tokenizer())
    controls = [LogitBias({5: 9.0}), Steer(tiny.vector())]
    controls += [PPLM(**aim, iterations=1), Lookahead(**aim)] * engine.fast_path
    for fields in [*({"controls": [own]} for own in controls), {"num_beams": 2, "repetition_penalty": 2}]:
        [sample], [unscored] = (
            engine.generate(prompt, max_tokens=3, seed=0, prompt_logprobs=x, **fields) for x in (2, None)
        )
        assert_scored(model, prompt, sample)
        assert sample.token_ids == unscored.token_ids


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_vector_at_all_positions_steers_them(family, max_tokens):
    model, prompt = tiny.model(family), tiny.random_prompt(600)
    engine = Engine.from_model(model, tiny.tokenizer())
    ablated = Steer(tiny.vector(1), positions="all", mode="ablate")
    steers = [[], [Steer(tiny.vector(), positions="all")], [ablated, Steer(tiny.vector())]]
    requests = [Request(prompt, max_tokens=max_tokens, prompt_logprobs=2, n=2, controls=own) for own in steers]
    for sample in engine.generate(requests):
        with hooked(blocks(model), steers[sample.id], len(prompt)):
            assert_scored(model, prompt, sample)
    plain = {"max_tokens": 3, "seed": 0}  # which must not be given the steered pages
    assert engine.generate(prompt, **plain) == tiny.engine(family).generate(prompt, **plain)


def test_a_whole_context_is_scored_once_and_a_block_at_a_time(monkeypatch):
    engine, head, rows = tiny.engine(), LMHead.__call__, []
    monkeypatch.setattr(LMHead, "__call__", lambda self, states: rows.append(len(states)) or head(self, states))
    done = engine.generate(tiny.random_prompt(1024), max_tokens=0, prompt_logprobs=0, n=4, logprobs=0)
    assert {(x.text, x.finish_reason, len(x.prompt_logprobs), len(x.token_logprobs)) for x in done} == {
        ("", "length", 1024, 0)
    }
    assert max(rows) <= 128 and sum(rows) == 1023 + 4
    assert engine.stats().prompt_tokens < 1100 and engine.stats().generated_tokens == 0


def test_what_cannot_be_scored():
    with pytest.raises(RequestError, match="max_tokens"):
        Request("A", max_tokens=0)
    with pytest.raises(RequestError, match="encoder-decoder"):
        Engine.from_model(tiny.seq2seq("t5"), tiny.tokenizer()).generate("A", prompt_logprobs=0)
