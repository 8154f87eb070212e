"""Used words and fades on the device, against the host's own account of them."""

import numpy as np
import pytest
import torch

import tiny
from tiltlm_engine.controls.base import DecayRule
from tiltlm_engine.controls.bias import BiasRow, BiasState, BiasTerm, UsedWords
from tiltlm_engine.sampler.bias import word_table
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.bias_state import Fades


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer(), tiny.sentencepiece_like()], ids=["bytes", "pieces"])
def test_the_same_words_are_used(target, tokenizer):
    vocabulary, device = Vocabulary(tokenizer), torch.device(target.device)
    texts = [tokenizer.encode(text) for text in (tiny.TEXT, tiny.TEXT.upper())]
    spelled = [token for character in tiny.TEXT for token in tokenizer.encode(character)]
    drawn = torch.randint(vocabulary.size, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = torch.tensor([own[: 30 if target.interpreted else 90] for own in (*texts, spelled, drawn)])
    width, words, at = logit_width(vocabulary.size), word_table(vocabulary, device), torch.tensor([4, 0, 2, 1])
    used, spellings = torch.zeros(5, width // 32, dtype=torch.int32, device=device), torch.zeros(5, 2).long().to(device)
    hosts, form = [UsedWords(vocabulary) for _ in rows], load_backend(target.backend, device, "bias_state")
    for tokens in rows.T.contiguous():
        form.use_words_(words, used, spellings, target.move(at), target.move(tokens))
        for host, token in zip(hosts, tokens.tolist(), strict=True):
            host.add(token)
        assert used.cpu()[at].tolist() == [host.mask.tolist() for host in hosts]
    assert not used[3].any()


def test_terms_fade_and_turn_alike(target):
    random, at = np.random.default_rng(0), torch.tensor([2, 0])
    table = np.stack([random.normal(0.15, 0.3, (2, 50)), random.choice(3, (2, 50), p=[0.2, 0.65, 0.15])], 2)
    table, places = table.astype(np.float32), torch.tensor([[1, -1, 0], [0, 0, 0], [-1, 0, -1]])
    strengths = torch.tensor(random.normal(size=(3, 3))).float()
    fades = Fades(
        *map(target.move, (torch.tensor(table), places, torch.zeros(3, 3, 2).double(), strengths, strengths.clone()))
    )
    hosts = {
        (slot, term): BiasState([BiasTerm(BiasRow(None, None, None, DecayRule(*table[place].T)), 1, False)], None, ())
        for slot in (2, 0)
        for term, place in enumerate(places[slot])
        if place >= 0
    }
    form, factors = load_backend(target.backend, torch.device(target.device), "bias_state"), set()
    for tokens in torch.tensor(random.integers(50, size=(60, 2))):
        form.fade_(fades, target.move(at), target.move(tokens), 3)
        right = strengths.clone()
        for (slot, term), host in hosts.items():
            host.add(int(tokens[at == slot]))
            right[slot, term] *= host.factor(0)
            factors.add(host.factor(0))
        torch.testing.assert_close(fades.scales.cpu(), right, rtol=1e-6, atol=0)
    assert min(factors) < 0 and {0.4, 1} <= factors
