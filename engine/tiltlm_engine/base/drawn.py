"""What may be reported of one token."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    """PPLM's two candidates for one token."""

    winner: str  # "steered" where that changed the token, and otherwise "unsteered"
    unsteered_id: int
    steered_id: int
    unsteered_valence: float
    steered_valence: float


@dataclass(frozen=True)
class Drawn:
    """A row's next token, and what may be reported of it."""

    token: int
    logprob: float = 0.0
    best: tuple[tuple[int, float], ...] = ()
    choice: Choice | None = None
    lift: float = 0.0
