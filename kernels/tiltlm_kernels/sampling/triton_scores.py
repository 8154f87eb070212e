"""Triton device functions that turn logits into scores. Every kernel reads the logits through these."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling import settings
from tiltlm_kernels.sampling.triton_args import Inputs

GROUP = tl.constexpr(64)  # adjacent tokens
NEG_INF = tl.constexpr(float("-inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
MIN_TEMPERATURE = tl.constexpr(settings.MIN_TEMPERATURE)
MAX_TEMPERATURE = tl.constexpr(settings.MAX_TEMPERATURE)


@triton.jit
def row_settings(inputs: Inputs, row: tensor) -> tuple[tensor, tensor, tensor]:
    """A row's temperature, top-k (0 if it cuts nothing) and top-p, with greedy as temperature 1 and k = 1."""
    temperature = tl.load(inputs.temperature + row)
    top_k = tl.load(inputs.top_k + row)
    greedy = temperature == 0
    temperature = tl.where(greedy, 1.0, tl.minimum(tl.maximum(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE))
    top_k = tl.where(greedy, 1, tl.where((top_k > 0) & (top_k < inputs.vocab), top_k, 0))
    return temperature, top_k, tl.load(inputs.top_p + row)


@triton.jit
def load_scores(
    inputs: Inputs, slots: tensor, row: tensor, groups: tensor, PAIR: tl.constexpr
) -> tuple[tensor, tensor]:
    """The clean and the fused scores [groups, GROUP], -inf past the vocabulary. Without PAIR both are clean."""
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    wanted = ids < inputs.vocab
    logits = tl.load(inputs.clean + row * inputs.clean_stride + ids, mask=wanted)  # under way while the bias is found
    bias = _load_bias(inputs, slots, row, groups, ids, wanted)
    clean = _biased(logits, wanted, bias)
    fused = clean
    if PAIR:
        # Kept multiplied by the temperature, which the draw divides out again. A share of 0 drops even -inf.
        steered = _biased(tl.load(inputs.steered + row * inputs.steered_stride + ids, mask=wanted), wanted, bias)
        steered_share = tl.load(inputs.gm_scale + row)
        clean_share = row_settings(inputs, row)[0] * (1 - steered_share)
        fused = tl.where(steered_share == 0, 0.0, steered) * steered_share
        fused = _drop_nan(fused + tl.where(clean_share == 0, 0.0, clean) * clean_share)
    return clean, fused


@triton.jit
def weights_of(scores: tensor, peak: tensor, temperature: tensor) -> tensor:
    # Subtracting first keeps a tiny temperature from overflowing.
    return tl.exp((scores - tl.maximum(peak, -FLOAT_MAX)) * (1 / temperature))


@triton.jit
def likely(weights: tensor, inputs: Inputs, row: tensor) -> tensor:
    """Without those below the row's min-p. The likeliest token's weight is 1."""
    return tl.where(weights >= tl.load(inputs.min_p + row), weights, 0.0)


@triton.jit
def _biased(logits: tensor, wanted: tensor, bias: tensor) -> tensor:
    return _drop_nan(tl.where(wanted, logits.to(tl.float32) + bias, NEG_INF))


@triton.jit
def _load_bias(inputs: Inputs, slots: tensor, row: tensor, groups: tensor, ids: tensor, wanted: tensor) -> tensor:
    bias = tl.zeros(ids.shape, tl.float32)
    slot = row * slots
    while slot < (row + 1) * slots:
        table_row = tl.load(inputs.rows + slot).to(tl.int64)
        scale = tl.load(inputs.scale + slot)
        if (table_row >= 0) & (scale != 0):
            term = scale * tl.load(inputs.table + table_row * inputs.table_stride + ids, mask=wanted).to(tl.float32)
            if tl.load(inputs.once + slot):
                term = tl.where(_bits(inputs.used, inputs, row, groups) & (term > 0), 0.0, term)
            bias += term
        slot += 1
    if inputs.masked != 0:
        bias = tl.where(_bits(inputs.allowed, inputs, row, groups), bias, NEG_INF)
    return bias


@triton.jit
def _bits(masks: tensor, inputs: Inputs, row: tensor, groups: tensor) -> tensor:
    """A group's bits are two words of the mask."""
    width, firsts, bits = tl.cdiv(inputs.vocab, 32), 2 * groups[:, None], tl.arange(0, GROUP)[None, :]
    at = masks + row * width + firsts
    words = tl.where(bits < 32, tl.load(at, mask=firsts < width), tl.load(at + 1, mask=firsts + 1 < width))
    return (words >> (bits & 31) & 1) != 0


@triton.jit
def _drop_nan(scores: tensor) -> tensor:
    return tl.where(scores == scores, tl.minimum(scores, FLOAT_MAX), NEG_INF)
