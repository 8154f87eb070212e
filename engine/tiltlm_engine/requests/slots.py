"""What the fast path keeps for a running row."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Trial:
    """Look-ahead's candidates for a row's next position, each already run."""

    tokens: Tensor
    keys: Tensor  # [candidates, layers, kv heads, D]
    values: Tensor
    states: Tensor  # [candidates, H]


@dataclass(eq=False)
class Layout:
    """The caches of some PPLM rows, side by side. It lives as long as one of them holds it."""

    steered: Tensor  # [layers, keys and values, rows, kv heads, columns, D]
    norms: Tensor  # [rows, layers]: what each gradient was last divided by
    plan: tuple[int, int, int] | None  # rows, rows with padding, and horizon; None once one of them has moved
    clean: Tensor | None = None  # a copy of the rows' pages, if they run soft tokens

    @property
    def bytes(self) -> int:
        return self.steered.nbytes + (0 if self.clean is None else self.clean.nbytes)


@dataclass
class Held:
    owed: int  # pages promised to the row and not yet taken
    state_sum: Tensor  # [H] float32: of the cached positions that the row's head judges, if it has one
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens
    state: Tensor | None = None  # [H]: of the newest token
    layout: Layout | None = None
    seat: int = 0  # in the layout
    trial: Trial | None = None
