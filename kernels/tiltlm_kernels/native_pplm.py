"""PPLM's attention and cache update in C. Everything is float32, and shaped as in `Descent`."""

from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.cache_update import SMALLEST_NORM, Descent, StepSettings


def attend(
    vectors: Tensor, scored: Tensor, mixed: Tensor, hidden: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Gives shares = softmax(vectors @ scored.mT), and shares @ mixed. The two caches have the same strides.

    With the `weights` of a forward pass, the shares are that softmax's gradient instead. `hidden` is
    [R, 1, tokens, 1, columns], and a token's queries are adjacent.
    """
    shape, columns = vectors.shape, scored.shape[2]
    shares, out = vectors.new_empty(*shape[:3], columns), vectors.new_empty(shape)
    tensors = [vectors.contiguous(), scored, mixed, weights, hidden.contiguous(), shares, out]
    native.call("pass", tensors, [*shape[:3], columns, shape[3], *scored.stride()[:2], hidden.shape[2]])
    return shares, out


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    parts = [x for part in (keys, values) for x in (part.cache, part.weights.contiguous(), part.vectors.contiguous())]
    own_norms = norms.contiguous()
    sizes = [*keys.weights.shape, keys.cache.shape[3], *keys.cache.stride()[:2], *values.cache.stride()[:2]]
    native.call("update", [*parts, *(x.contiguous() for x in settings), own_norms], sizes, SMALLEST_NORM)
    norms.copy_(own_norms)
