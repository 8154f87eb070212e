"""Used words and fades in C. The tables are contiguous."""

from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.bias_state import FLOOR, FULL_FADE, KEEPS_A_TURN, TURNED_FACTOR, TURNED_TOKENS, TURNS, Fades, Words


def takes(at: Tensor) -> bool:
    return native.LIBRARY is not None and at.is_cpu


def use_words_(words: Words, used: Tensor, spellings: Tensor, at: Tensor, tokens: Tensor) -> None:
    tensors = [*words[:4], used, spellings, at.contiguous(), tokens.contiguous()]
    native.call("use_words", tensors, [len(at), len(words.hashes), used.shape[1]])


def fade_(fades: Fades, at: Tensor, tokens: Tensor) -> None:
    sizes = [len(at), fades.places.shape[1], fades.table.shape[1], KEEPS_A_TURN, TURNS]
    native.call(
        "fade", [*fades, at.contiguous(), tokens.contiguous()], sizes, FULL_FADE, FLOOR, TURNED_TOKENS, TURNED_FACTOR
    )
