"""`BiasRows`: a batch's logit bias, as references into a table of shared rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

MASK_BITS = 32


@dataclass(frozen=True)
class BiasRows:
    """Row b gets the sum over its slots s of `scale[b, s] * table[rows[b, s]]`.

    Where `once[b, s]` is set, that term is at most 0 for the tokens in the row's `used` mask.
    A slot whose row is -1, or whose scale is 0, is empty. A token that `allowed` lacks is never sampled.
    """

    table: Tensor  # [T, V] float
    rows: Tensor  # [B, S] int
    scale: Tensor  # [B, S] float
    once: Tensor  # [B, S] bool
    used: Tensor  # [B, ceil(V / 32)] int32; token t is bit t % 32 of word t // 32
    allowed: Tensor | None = None  # a mask like `used`

    def select(self, batch_rows: Tensor | slice | list[int]) -> "BiasRows":
        """Returns the bias of these rows of the batch."""
        allowed = None if self.allowed is None else self.allowed[batch_rows]
        rows, scale, once, used = (x[batch_rows] for x in (self.rows, self.scale, self.once, self.used))
        return BiasRows(self.table, rows, scale, once, used, allowed)


def num_mask_words(vocab: int) -> int:
    return -(-vocab // MASK_BITS)  # the int32s in a bitmask with one bit for each token


def as_bias_rows(bias: Tensor | BiasRows | None, logits: Tensor) -> BiasRows:
    """Validates a bias against its logits, and converts it to the contiguous `BiasRows` that the backends take.

    Each batch row adds a few terms: scaled rows of `table`. A `once` term gives no boost to `used` tokens.
    """
    (batch, vocab), device = logits.shape, logits.device
    if not isinstance(bias, BiasRows):  # a dense bias becomes the table, with one reference of scale 1 for each row
        if bias is not None and bias.shape not in ((vocab,), (batch, vocab)):
            raise ValueError(f"bias must have shape [{vocab}] or [{batch}, {vocab}], not {list(bias.shape)}")
        table = torch.empty(0, vocab, device=device) if bias is None else torch.atleast_2d(bias)
        shape = (batch, 0 if bias is None else 1)
        rows = torch.zeros(shape, dtype=torch.int32, device=device)
        if len(table) > 1:
            rows = torch.arange(batch, dtype=torch.int32, device=device)[:, None]
        bias = BiasRows(
            table,
            rows,
            scale=torch.ones(shape, device=device),
            once=torch.zeros(shape, dtype=torch.bool, device=device),
            used=torch.empty(batch, num_mask_words(vocab), dtype=torch.int32, device=device),
        )

    per_term, mask = (batch, bias.rows.shape[-1]), (batch, num_mask_words(vocab))
    shapes = {"table": (len(bias.table), vocab), "rows": per_term, "scale": per_term, "once": per_term, "used": mask}
    shapes |= {} if bias.allowed is None else {"allowed": mask}
    for name, expected in shapes.items():
        tensor = getattr(bias, name)
        if tensor.shape != expected:
            raise ValueError(f"bias.{name} must have shape {list(expected)}, not {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"bias.{name} is on {tensor.device}, but the logits are on {device}")
        if name in ("used", "allowed") and tensor.dtype != torch.int32:
            raise ValueError(f"bias.{name} must be int32, not {tensor.dtype}")
    if bias.rows.is_cpu and bias.rows.numel() and int(bias.rows.max()) >= len(bias.table):
        raise ValueError(f"bias.rows names row {int(bias.rows.max())} of a table of {len(bias.table)}")
    return BiasRows(
        with_contiguous_rows(bias.table),
        bias.rows.int().contiguous(),
        bias.scale.float().contiguous(),
        bias.once.bool().contiguous(),
        bias.used.contiguous(),
        None if bias.allowed is None else bias.allowed.contiguous(),
    )


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    """Returns the matrix itself if its last stride is 1, whatever its row stride, and otherwise a copy."""
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()
