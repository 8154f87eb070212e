"""Tests of `SteeringProcessor` inside transformers' `generate`."""

import pytest
import torch

import tiny
from tiltlm import NIWF, PPLM, PPMI, Engine, LogitBias, Lookahead, RequestError, Valence, corpus_from_texts
from tiltlm.transformers import SteeringProcessor

PROMPTS = ["The database stores tables on disk and", "A cipher"]


def controls():
    corpus = corpus_from_texts([tiny.TEXT], tiny.tokenizer())
    return [NIWF(corpus), Valence("positive", lexicon=tiny.lexicon()[0]), LogitBias({0: -torch.inf, 7: 1})]


def generate(processor, rows, model=None, **options):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    options = {"max_new_tokens": 20, "do_sample": False, "logits_processor": [processor]} | options
    return (model or tiny.model()).generate(ids, attention_mask=mask, **options)[:, width:].tolist()


@pytest.mark.parametrize("vocab_size", [len(tiny.tokenizer()), 400])
def test_a_left_padded_batch_matches_the_engine_and_the_processor_is_reusable(vocab_size):
    model, steering = tiny.model(vocab_size=vocab_size), controls()
    rows = [[token % 400 for token in tiny.tokenizer().encode(prompt)] for prompt in PROMPTS]
    expected = Engine.from_model(model, tiny.tokenizer()).generate(
        rows, controls=steering, temperature=0, max_tokens=20
    )
    processor = SteeringProcessor(tiny.tokenizer(), steering)
    assert generate(processor, rows, model) == [x.token_ids for x in expected] != generate(lambda _, x: x, rows, model)
    assert generate(processor, rows[1:], model) == [expected[1].token_ids]


def test_sampling_sees_the_bias_once_and_its_input_is_not_changed():
    tokenizer, scores = tiny.tokenizer(), torch.randn(2, 448)
    [cipher], [key], before = tokenizer.encode(" cipher"), tokenizer.encode(" key"), scores.clone()
    processor = SteeringProcessor(tokenizer, [LogitBias({cipher: 2, key: 3}, once=True, strength=2)])
    added = torch.zeros(2, 448)
    added[0, key], added[1, cipher], added[1, key] = 6, 4, 6
    assert torch.allclose(processor(torch.tensor([[cipher], [5]]), scores), scores + added) and scores.equal(before)
    added[1, key] = 0
    assert torch.allclose(processor(torch.tensor([[cipher, 5], [5, key]]), scores), scores + added)


@pytest.mark.parametrize("renormalize", [False, True])
def test_beams_are_ranked_by_renormalised_scores_with_a_once_rule_for_each_beam(renormalize):
    tokenizer = tiny.tokenizer()
    bias = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0)) * 4
    words = [tokenizer.decode([token]).removeprefix(" ").casefold() for token in range(len(tokenizer))]
    bias[[len(word) < 3 or not word.isalpha() or any(word in x for x in set(words) - {word}) for word in words]] = 0

    def reference(ids, scores):
        seen_words = [{words[token] for token in row} for row in ids.tolist()]
        return (
            scores + torch.tensor([[word not in seen for word in words] for seen in seen_words]) * bias
        ).log_softmax(1)

    processor = SteeringProcessor(tokenizer, [LogitBias(dict(enumerate(bias.tolist())), once=True)])
    rows, options = list(map(tokenizer.encode, PROMPTS)), {"num_beams": 4, "num_return_sequences": 4}
    assert generate(processor, rows, renormalize_logits=renormalize, **options) == generate(reference, rows, **options)


def test_chat_and_documents_count_only_the_output():
    engine, messages = tiny.engine(), [{"role": "user", "content": tiny.TEXT[:200]}]
    for inputs, steering in [
        ({"messages": messages}, controls()),
        ({"prompt": tiny.TEXT}, [PPMI("prompt", "key", strength=5)]),
    ]:
        [expected] = engine.generate(**inputs, controls=steering, temperature=0, max_tokens=12)
        processor = SteeringProcessor(tiny.tokenizer(), steering)
        assert generate(processor, [tiny.tokenizer().encode(expected.prompt)], max_new_tokens=12) == [
            expected.token_ids
        ]


@pytest.mark.parametrize("control", [PPLM(label="positive"), Lookahead(label="positive")])
def test_controls_that_need_the_kv_cache_are_rejected(control):
    with pytest.raises(RequestError, match="KV cache.*tiltlm serve"):
        SteeringProcessor(tiny.tokenizer(), [control])
