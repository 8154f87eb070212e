"""How often the Triton sampler reads a row, counted in the interpreter, and its cutoff on rows that are hard to bin."""

from unittest import mock

import numpy as np
import pytest
import torch

import tiny
from sampling_formula import distribution, midpoints
from tiltlm_kernels import sample

pytestmark = tiny.NEEDS_INTERPRETER
VOCAB = 12_288
NORMAL = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
ROWS = {
    "peaked": 4 * NORMAL,
    "shallow": NORMAL / 2,
    "rounded": NORMAL.bfloat16().float(),
    "mostly banned": NORMAL.where(NORMAL > 2, -torch.inf),
    "flat": torch.zeros(VOCAB),
    "one peak over a close floor": (NORMAL / 1e4).index_fill(0, torch.tensor([77]), 8),
}


def sample_counting_loads(row, uniform, **settings):
    """Returns the token, the loads from the row as a multiple of its length, and all other loads in that unit."""
    from triton.runtime.interpreter import interpreter_builder as builder

    logits, counts, load = row[None].clone(), np.zeros(2), builder.create_masked_load

    def counting(pointers, mask, *rest):
        read = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        counts[:] += np.bincount((read < logits.data_ptr()) | (read >= logits.data_ptr() + logits.nbytes), minlength=2)
        return load(pointers, mask, *rest)

    with mock.patch.object(builder, "create_masked_load", counting):
        return int(sample(logits, torch.tensor([uniform]), backend="triton", **settings)), *(counts / len(row))


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (0, 0.4), (300, 0.953)])
def test_the_last_survivor_is_sampled_in_at_most_four_reads(name, top_k, top_p):
    row = ROWS[name]
    probs = distribution(row.numpy(), 0.9, top_k, top_p)
    order = np.argsort(-row.numpy(), kind="stable")
    last = order[np.count_nonzero(probs) - 1]
    # One survivor more or less would move this token's interval of the CDF, or take it away.
    token, reads, others = sample_counting_loads(
        row, float(midpoints(probs, last)), temperature=0.9, top_k=top_k, top_p=top_p
    )
    print(f"{name}, {top_k}, {top_p}: {reads:.2f} reads, and {others:.2f} of the workspace")
    assert token == last and 1 < reads <= 4
    assert others < 1 or top_k or name in ("flat", "one peak over a close floor")  # there, all share the cutoff's bin


@pytest.mark.parametrize("settings", [{"top_k": 50}, {"temperature": 0}, {}])
def test_other_rows_are_read_once_and_a_little(settings):
    assert 1 < sample_counting_loads(ROWS["peaked"], 0.5, **settings)[1] <= 1 + 4096 / VOCAB
