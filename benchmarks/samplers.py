"""The fused sampling kernel and its peers. Each returns a function that applies a bias, a temperature and top-k."""

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper

from tiltlm_kernels import BiasRows, sample

TEMPERATURE, TOP_K = 0.8, 50


def random_inputs(rows, vocab, dtype, device):
    torch.manual_seed(0)
    return torch.randn(rows, vocab, device=device).mul_(3).to(dtype), torch.rand(vocab, device=device) * 5


def fused(logits, bias, top_k=TOP_K, top_p=1.0):
    """Returns a call of the fused kernel, with its settings on the device as the engine passes them."""
    ones, device = torch.ones(len(logits), device=logits.device), logits.device
    used = torch.zeros(len(logits), -(-len(bias) // 32), dtype=torch.int32, device=device)
    slots = torch.zeros(len(logits), 1, dtype=torch.int32, device=device)
    settings = {"temperature": ones * TEMPERATURE, "top_k": ones.int() * top_k, "top_p": ones * top_p}
    settings["bias"] = BiasRows(bias[None], slots, ones[:, None], slots.bool(), used)
    return lambda: sample(logits, torch.rand_like(ones), **settings)


def eager_chain(logits, bias):
    """Returns a call of transformers' logits processors and `multinomial`."""
    processors = LogitsProcessorList([TemperatureLogitsWarper(TEMPERATURE), TopKLogitsWarper(TOP_K)])
    return lambda: torch.multinomial(processors(None, logits + bias).softmax(1), 1)


def topk_first(logits, bias):
    """Returns the fastest sampler in plain torch: after the add and `topk`, it sees only k values a row."""

    def run():
        best, ids = (logits + bias).topk(TOP_K, sorted=False)
        return ids.gather(1, torch.multinomial((best / TEMPERATURE).softmax(1), 1))

    return run


def vllm(logits, bias):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, random_sample

    top_k = torch.full((len(logits),), TOP_K, dtype=torch.int32, device=logits.device)
    return lambda: random_sample(apply_top_k_top_p((logits + bias).div_(TEMPERATURE), top_k, None).softmax(1), {})


def flashinfer(logits, bias):
    from flashinfer.sampling import top_k_top_p_sampling_from_logits

    return lambda: top_k_top_p_sampling_from_logits((logits + bias).div_(TEMPERATURE), TOP_K, 1.0)
