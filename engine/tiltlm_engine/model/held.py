"""What the fast path keeps for a running row."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Trial:
    """Look-ahead's candidates for a row's next position, each already run."""

    tokens: list[int]
    keys: Tensor  # [candidates, layers, kv heads, D]
    values: Tensor
    states: Tensor  # [candidates, H]


@dataclass
class Held:
    owed: int  # pages promised to the row and not yet taken
    state_sum: Tensor  # [H] float32: of the cached positions that the row's head judges, if it has one
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens
    steered: Tensor | None = None  # PPLM's second cache: [layers, keys and values, 1, kv heads, positions, D]
    norms: Tensor | None = None  # [layers]: what PPLM last divided each gradient by
    trial: Trial | None = None
