"""The penalties on every backend, against a loop over the tokens."""

import pytest
import torch

from tiltlm_kernels.penalties import IN_OUTPUT, IN_PROMPT, NO_PENALTIES, penalise_


@pytest.mark.parametrize("vocab", [1, 45, 4100])
def test_against_the_formula(target, vocab):
    torch.manual_seed(vocab)
    logits = torch.randn(4, vocab + 3)[:, :vocab] * 5
    logits[:, 7::9] = -torch.inf
    in_prompt, repeats = torch.rand(5, vocab) < 0.02, torch.randint(4, (5, vocab)) * (torch.rand(5, vocab) < 0.03)
    repeats[:, -1] = 2
    penalties, rows, slots = torch.rand(5, 3) * 2 + torch.tensor([0.1, -1, -1]), [3, 0, 1], [1, 4, 2]
    penalties[2] = torch.tensor(NO_PENALTIES)
    expected = logits.double()
    for row, slot in zip(rows, slots, strict=True):
        repetition, presence, frequency = penalties[slot].tolist()
        for token in range(vocab):
            if in_prompt[slot, token] or repeats[slot, token]:
                expected[row, token] *= repetition if expected[row, token] < 0 else 1 / repetition
            expected[row, token] -= presence * bool(repeats[slot, token]) + frequency * int(repeats[slot, token])
    counts, logits = (in_prompt * IN_PROMPT + repeats * IN_OUTPUT).int(), target.move(logits)
    penalise_(logits, *map(target.move, (torch.tensor(rows), counts, penalties, torch.tensor(slots))), target.backend)
    torch.testing.assert_close(logits.cpu().double(), expected, rtol=1e-6, atol=1e-6)
