"""Triton device functions that turn logits into scores, by adding the bias. A group is 64 adjacent token ids."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling import settings
from tiltlm_kernels.sampling.triton_args import GROUP, Inputs

NEG_INF = tl.constexpr(float("-inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
MIN_TEMPERATURE = tl.constexpr(settings.MIN_TEMPERATURE)
MAX_TEMPERATURE = tl.constexpr(settings.MAX_TEMPERATURE)


@triton.jit
def row_params(inputs: Inputs, row: tensor) -> tuple[tensor, tensor, tensor]:
    """Returns a row's temperature, top-k (0 if it is off) and top-p. Greedy is temperature 1 and k = 1."""
    temperature = tl.load(inputs.temperature + row)
    top_k = tl.load(inputs.top_k + row)
    greedy = temperature == 0
    temperature = tl.where(greedy, 1.0, tl.minimum(tl.maximum(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE))
    top_k = tl.where(greedy, 1, tl.where((top_k > 0) & (top_k < inputs.vocab), top_k, 0))
    return temperature, top_k, tl.load(inputs.top_p + row)


@triton.jit
def load_scores(
    inputs: Inputs, num_terms: tensor, row: tensor, groups: tensor, PPLM_PAIR: tl.constexpr
) -> tuple[tensor, tensor]:
    """Returns biased logits [groups, GROUP], and their mix with PPLM's steered ones (without those, themselves)."""
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    in_vocab = ids < inputs.vocab  # the other ids score -inf
    logits = tl.load(inputs.clean + row * inputs.clean_stride + ids, mask=in_vocab)  # in flight during the bias loads
    bias = _load_bias(inputs, num_terms, row, groups, ids, in_vocab)
    clean = _add_bias(logits, in_vocab, bias)
    fused = clean
    if PPLM_PAIR:
        # Kept multiplied by the temperature, which sampling divides out again. A weight of 0 drops even -inf.
        steered = _add_bias(tl.load(inputs.steered + row * inputs.steered_stride + ids, mask=in_vocab), in_vocab, bias)
        steered_weight = tl.load(inputs.gm_scale + row)
        clean_weight = row_params(inputs, row)[0] * (1 - steered_weight)
        fused = tl.where(steered_weight == 0, 0.0, steered) * steered_weight
        fused = _replace_nan(fused + tl.where(clean_weight == 0, 0.0, clean) * clean_weight)
    return clean, fused


@triton.jit
def exp_weights(scores: tensor, row_max: tensor, temperature: tensor) -> tensor:
    """Returns unnormalised probabilities. Subtracting first keeps a tiny temperature from overflowing."""
    return tl.exp((scores - tl.maximum(row_max, -FLOAT_MAX)) * (1 / temperature))


@triton.jit
def apply_min_p(weights: tensor, inputs: Inputs, row: tensor) -> tensor:
    """Zeroes the weights below the row's min-p. The likeliest token's weight must be 1."""
    return tl.where(weights >= tl.load(inputs.min_p + row), weights, 0.0)


@triton.jit
def _add_bias(logits: tensor, in_vocab: tensor, bias: tensor) -> tensor:
    return _replace_nan(tl.where(in_vocab, logits.to(tl.float32) + bias, NEG_INF))


@triton.jit
def _load_bias(inputs: Inputs, num_terms: tensor, row: tensor, groups: tensor, ids: tensor, in_vocab: tensor) -> tensor:
    """Sums the row's `num_terms` logit biases, each a scaled table row, at `ids`. Disallowed tokens get -inf."""
    bias = tl.zeros(ids.shape, tl.float32)
    slot = row * num_terms
    while slot < (row + 1) * num_terms:
        table_row = tl.load(inputs.rows + slot).to(tl.int64)
        scale = tl.load(inputs.scale + slot)
        if (table_row >= 0) & (scale != 0):
            term = scale * tl.load(inputs.table + table_row * inputs.table_stride + ids, mask=in_vocab).to(tl.float32)
            if tl.load(inputs.once + slot):  # this bias does not boost tokens that were already generated
                term = tl.where(_load_mask_bits(inputs.used, inputs, row, groups) & (term > 0), 0.0, term)
            bias += term
        slot += 1
    if inputs.masked != 0:
        bias = tl.where(_load_mask_bits(inputs.allowed, inputs, row, groups), bias, NEG_INF)
    return bias


@triton.jit
def _load_mask_bits(masks: tensor, inputs: Inputs, row: tensor, groups: tensor) -> tensor:
    """Returns a packed token mask as booleans [groups, GROUP]. A group's bits are two of its words."""
    width, firsts, bits = tl.cdiv(inputs.vocab, 32), 2 * groups[:, None], tl.arange(0, GROUP)[None, :]
    pointers = masks + row * width + firsts
    words = tl.where(bits < 32, tl.load(pointers, mask=firsts < width), tl.load(pointers + 1, mask=firsts + 1 < width))
    return (words >> (bits & 31) & 1) != 0


@triton.jit
def _replace_nan(scores: tensor) -> tensor:
    return tl.where(scores == scores, tl.minimum(scores, FLOAT_MAX), NEG_INF)
