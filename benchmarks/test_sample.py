"""The fused sampling kernel beside other samplers."""

import pytest
import torch

import samplers
from tiltlm_engine.base.config import choose_device

ROWS, VOCAB, DEVICE = 64, 50_257, choose_device(None)


@pytest.mark.parametrize("peer", [samplers.eager_chain, samplers.topk_first, samplers.vllm, samplers.flashinfer])
@torch.inference_mode()
def test_sampling(time_against, peer):
    if peer in (samplers.vllm, samplers.flashinfer):
        pytest.importorskip(peer.__name__)
    if peer is samplers.flashinfer and DEVICE.type != "cuda":
        pytest.skip("needs a CUDA GPU")
    logits, bias = samplers.random_inputs(ROWS, VOCAB, torch.float32, DEVICE)
    ours, theirs = samplers.fused(logits, bias), peer(logits, bias)
    best = (logits + bias).topk(samplers.TOP_K).indices
    assert all((run().view(-1, 1) == best).any(1).all() for run in (ours, theirs))
    time_against(ours, theirs, rounds=9, iterations=5)
