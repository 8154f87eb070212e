"""What a drawn token does to its row's bias: it uses up words, and makes terms fade. All state is kept by slot."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

FULL_FADE, FLOOR = 3.0, 0.4
TURNED_TOKENS, TURNED_FACTOR = 3, -0.5
ENDS_A_TURN, KEEPS_A_TURN, TURNS = range(3)


class Words(NamedTuple):
    """A vocabulary's words, by hash. All are int64."""

    # [V, 4]: the hash of the token's word, the factor by which that shifts the hash of a text that it is appended to,
    # whether the token can continue a word, and whether another can continue it
    by_token: Tensor
    hashes: Tensor  # of each token's word, in ascending order, so the tokens of one word lie side by side
    counts: Tensor  # in that order: the tokens that have this word
    tokens: Tensor  # in that order, and then as many spare ones as `window` has
    window: Tensor  # 0, 1, … up to the largest count


class Fades(NamedTuple):
    table: Tensor  # [fadings, V, 2] float32: each token's gain and kind
    places: Tensor  # [slots, terms] int64: in the table, or -1 for a term that does not fade
    states: Tensor  # [slots, terms, 2] float64: what has been gained, and the tokens for which a turn still holds
    strengths: Tensor  # [slots, terms] float32
    scales: Tensor  # the same shape: the strengths as they have faded


class BiasStateOps(Protocol):
    """What `in_torch` and `in_triton` both offer. `tokens` are those that the slots `at` have drawn."""

    def use_words_(self, words: Words, used: Tensor, spellings: Tensor, at: Tensor, tokens: Tensor) -> None:
        """Set the bits of the token's word, and of the word that it completes, in the int32 masks `used`.

        A slot's spelling is the hash of the word that its latest tokens spell, and whether that can go on.
        """

    def fade_(self, fades: Fades, at: Tensor, tokens: Tensor, terms: int) -> None:
        """No slot's terms past the first `terms` fade."""


def advanced(gained: Any, turned: Any, gain: Any, kind: Any) -> tuple[Any, Any]:
    """A fade's state after one more token. This and `factor` take numpy's numbers and tensors alike."""
    kept = (turned - 1).clip(min=0) * (kind == KEEPS_A_TURN)
    return gained + gain * (1 - 2 * (turned > 0)), kept + TURNED_TOKENS * (kind == TURNS)


def factor(gained: Any, turned: Any) -> Any:
    return (1 - gained / FULL_FADE).clip(FLOOR, 1) * (1 + (TURNED_FACTOR - 1) * (turned > 0))
