"""Used-word masks and bias decay on the device, against the engine's reference on the host."""

import numpy as np
import pytest
import torch

import tiny
from tiltlm_engine.controls.base import DecayRule
from tiltlm_engine.controls.bias import BiasRow, BiasState, BiasTerm, UsedWords
from tiltlm_engine.sampler.bias import word_table
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.bias_state import DecayState, store_tokens_


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer(), tiny.sentencepiece_like()], ids=["bytes", "pieces"])
def test_used_word_masks_match_the_host(target, tokenizer):
    vocabulary, device = Vocabulary(tokenizer), torch.device(target.device)
    texts = [tokenizer.encode(text) for text in (tiny.TEXT, tiny.TEXT.upper())]
    spelled = [token for character in tiny.TEXT for token in tokenizer.encode(character)]
    random_ids = torch.randint(vocabulary.size, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = torch.tensor([token_ids[: 30 if target.interpreted else 90] for token_ids in (*texts, spelled, random_ids)])
    width, words, slots = logit_width(vocabulary.size), word_table(vocabulary, device), torch.tensor([4, 0, 2, 1])
    used, current_words = (
        torch.zeros(5, width // 32, dtype=torch.int32, device=device),
        torch.zeros(5, 2).long().to(device),
    )
    references, ops = [UsedWords(vocabulary) for _ in rows], load_backend(target.backend, device, "bias_state")
    for tokens in rows.T.contiguous():
        ops.mark_used_words_(words, used, current_words, target.move(slots), target.move(tokens))
        for reference, token in zip(references, tokens.tolist(), strict=True):
            reference.add(token)
        assert used.cpu()[slots].tolist() == [reference.mask.tolist() for reference in references]
    assert not used[3].any()


def test_decay_and_negation_match_the_host(target):
    random, slots = np.random.default_rng(0), torch.tensor([2, 0])
    table = np.stack([random.normal(0.15, 0.3, (2, 50)), random.choice(3, (2, 50), p=[0.2, 0.65, 0.15])], 2)
    table, rule_ids = table.astype(np.float32), torch.tensor([[1, -1, 0], [0, 0, 0], [-1, 0, -1]])
    strengths = torch.tensor(random.normal(size=(3, 3))).float()
    decay = DecayState(
        *map(target.move, (torch.tensor(table), rule_ids, torch.zeros(3, 3, 2).double(), strengths, strengths.clone()))
    )
    references = {
        (slot, term): BiasState([BiasTerm(BiasRow(None, None, None, DecayRule(*table[rule_id].T)), 1, False)], None, ())
        for slot in (2, 0)
        for term, rule_id in enumerate(rule_ids[slot])
        if rule_id >= 0
    }
    ops, factors = load_backend(target.backend, torch.device(target.device), "bias_state"), set()
    for tokens in torch.tensor(random.integers(50, size=(60, 2))):
        ops.decay_(decay, target.move(slots), target.move(tokens), 3)
        expected = strengths.clone()
        for (slot, term), reference in references.items():
            reference.add(int(tokens[slots == slot]))
            expected[slot, term] *= reference.factor(0)
            factors.add(reference.factor(0))
        torch.testing.assert_close(decay.scales.cpu(), expected, rtol=1e-6, atol=0)
    assert min(factors) < 0 and {0.4, 1} <= factors


@pytest.mark.parametrize("in_c", [True, False])
def test_a_failed_token_is_stored_as_0(in_c):
    last_tokens, (slots, tokens) = torch.full((5,), 9), torch.tensor([[3, 7], [0, -1], [1, 2]]).T
    with tiny.c_kernels(in_c):
        assert store_tokens_(last_tokens, slots, tokens).tolist() == [7, 0, 2]
    assert last_tokens.tolist() == [0, 2, 9, 7, 9]
