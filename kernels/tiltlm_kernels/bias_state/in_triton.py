"""Used words and fades in Triton: one launch each, with one warp for each row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import bias_state
from tiltlm_kernels.backends import launch, power_of_two
from tiltlm_kernels.bias_state import Fades, Words

LANES = tl.constexpr(32)
FULL_FADE, FLOOR = tl.constexpr(bias_state.FULL_FADE), tl.constexpr(bias_state.FLOOR)
TURNED_TOKENS, TURNED_FACTOR = tl.constexpr(bias_state.TURNED_TOKENS), tl.constexpr(bias_state.TURNED_FACTOR)
KEEPS_A_TURN, TURNS = tl.constexpr(bias_state.KEEPS_A_TURN), tl.constexpr(bias_state.TURNS)


def use_words_(words: Words, used: Tensor, spellings: Tensor, at: Tensor, tokens: Tensor) -> None:
    sizes = len(words.hashes), used.shape[1]
    launch(words_kernel, (len(at),), at, words, used, spellings, at, tokens, *sizes, num_warps=1)


def fade_(fades: Fades, at: Tensor, tokens: Tensor, terms: int) -> None:
    sizes = {"TERMS": fades.places.shape[1], "SPAN": power_of_two(fades.places.shape[1])}
    launch(fade_kernel, (len(at),), at, fades, at, tokens, fades.table.shape[1], **sizes, num_warps=1)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["at", "tokens"])
def words_kernel(
    words: Words, used: tensor, spellings: tensor, at: tensor, tokens: tensor, size: tensor, width: tensor
) -> None:
    slot, entry = tl.load(at + tl.program_id(0)), words.by_token + 4 * tl.load(tokens + tl.program_id(0))
    own, spelling = tl.load(entry), spellings + 2 * slot
    spelled = tl.load(spelling) * tl.load(entry + 1) * (tl.load(entry + 2) & tl.load(spelling + 1)) + own
    tl.debug_barrier()
    tl.store(spelling, spelled)
    tl.store(spelling + 1, tl.load(entry + 3))
    _use(words, size, used + slot * width, own)
    if spelled != own:
        _use(words, size, used + slot * width, spelled)


@triton.jit
def _use(words: Words, size: tensor, used: tensor, wanted: tensor) -> None:
    # The search cuts its range in LANES each time, since each round waits for memory.
    lanes, first, span = tl.arange(0, LANES), tl.zeros((), tl.int32), size
    while span > 1:
        span = tl.cdiv(span, LANES)
        lasts = first + (lanes + 1) * span - 1
        below = (tl.load(words.hashes + lasts, mask=lasts < size, other=0) < wanted) & (lasts < size)
        first += span * tl.sum(below.to(tl.int32))
    first = tl.minimum(first, size - 1)
    count = tl.where(tl.load(words.hashes + first) == wanted, tl.load(words.counts + first), 0).to(tl.int32)
    for start in range(0, count, LANES):
        same = tl.load(words.tokens + first + start + lanes, mask=start + lanes < count, other=0).to(tl.int32)
        tl.atomic_or(used + (same >> 5), 1 << (same & 31), mask=start + lanes < count, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["at", "tokens"])
def fade_kernel(
    fades: Fades, at: tensor, tokens: tensor, vocab: tensor, TERMS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    terms = tl.load(at + tl.program_id(0)) * TERMS + tl.arange(0, SPAN)
    places = tl.load(fades.places + terms, mask=tl.arange(0, SPAN) < TERMS, other=-1)
    entry, fading = fades.table + 2 * (places * vocab + tl.load(tokens + tl.program_id(0))), places >= 0
    gain, kind = tl.load(entry, mask=fading).to(tl.float64), tl.load(entry + 1, mask=fading)
    gained, turned = tl.load(fades.states + 2 * terms, mask=fading), tl.load(fades.states + 2 * terms + 1, mask=fading)
    gained += tl.where(turned > 0, -gain, gain)
    turned = tl.where(kind == TURNS, TURNED_TOKENS, tl.where((kind == KEEPS_A_TURN) & (turned > 0), turned - 1, 0))
    tl.debug_barrier()
    tl.store(fades.states + 2 * terms, gained, mask=fading)
    tl.store(fades.states + 2 * terms + 1, turned, mask=fading)
    factor = tl.minimum(tl.maximum((1 - gained / FULL_FADE).to(tl.float32), FLOOR), 1.0)
    scales = tl.load(fades.strengths + terms, mask=fading) * factor * tl.where(turned > 0, TURNED_FACTOR, 1.0)
    tl.store(fades.scales + terms, scales, mask=fading)
