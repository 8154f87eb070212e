"""`sample` and `sample_pair`: each validates its arguments and calls a backend."""

import torch
from torch import Tensor

from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.sampling.bias import BiasRows, as_bias_rows, with_contiguous_rows
from tiltlm_kernels.sampling.settings import MAX_VOCAB, PairArgs, SamplingTensors, Setting, to_row_tensor


def sample(
    logits: Tensor,
    uniform: Tensor,
    *,
    bias: Tensor | BiasRows | None = None,
    temperature: Setting = 1.0,
    top_k: Setting = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    backend: str | None = None,
) -> Tensor:
    """Samples one token a row: `logits` [B, V] and `uniform` [B] in [0, 1) give int64 ids [B].

    Adds the bias, divides by the temperature, keeps the top k and the top p of those, drops any that is less likely
    than `min_p` times the likeliest, and takes the inverse CDF in id order. Ties go to the lower id, NaN counts as
    -inf, and a row with nothing to sample gives -1.
    """
    logits = _validate_logits("logits", logits)
    uniform = _validate_uniform(uniform, (len(logits),), logits)
    sampling = _sampling_tensors(logits, temperature, top_k, top_p, min_p)
    return load_backend(backend, logits.device).sample(logits, uniform, as_bias_rows(bias, logits), sampling)


def sample_pair(
    clean: Tensor,
    steered: Tensor,
    uniform: Tensor,
    *,
    gm_scale: Setting,
    valence: Tensor,
    direction: Setting,
    min_change: Setting,
    bias: Tensor | BiasRows | None = None,
    temperature: Setting = 1.0,
    top_k: Setting = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    candidates: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Samples two candidates a row and keeps one by its valence. `uniform` is [B, 2]; the result is int64 ids [B].

    With the bias added to both logits, u is sampled from `clean / temperature` with `uniform[:, 0]`, and v from
    `gm_scale * steered / temperature + (1 - gm_scale) * clean` with `uniform[:, 1]`. The result is v where
    `direction * (valence[v] - valence[u]) > min_change`, and u elsewhere. `valence` is [V] or [B, V].
    `candidates`, if given, is an int64 [B, 2] tensor that receives u and v.
    """
    clean, steered = _validate_logits("clean", clean), _validate_logits("steered", steered)
    (batch, vocab), device = clean.shape, clean.device
    if (steered.shape, steered.device) != (clean.shape, device):
        raise ValueError(f"steered must have the shape and device of clean: {list(clean.shape)} on {device}")
    if valence.shape not in ((vocab,), (batch, vocab)):
        raise ValueError(f"valence must have shape [{vocab}] or [{batch}, {vocab}], not {list(valence.shape)}")
    if candidates is not None and (candidates.shape, candidates.dtype) != ((batch, 2), torch.int64):
        raise ValueError(f"candidates must be an int64 tensor of shape [{batch}, 2]")
    uniform = _validate_uniform(uniform, (batch, 2), clean)
    sampling = _sampling_tensors(clean, temperature, top_k, top_p, min_p)
    pair = PairArgs(
        steered,
        to_row_tensor("gm_scale", gm_scale, clean),
        with_contiguous_rows(valence.to(device, torch.float32)).expand(batch, vocab),
        to_row_tensor("direction", direction, clean),
        to_row_tensor("min_change", min_change, clean),
    )
    ids, both_ids = load_backend(backend, device).sample_pair(clean, uniform, as_bias_rows(bias, clean), sampling, pair)
    if candidates is not None:
        candidates.copy_(both_ids)
    return ids


def _validate_logits(name: str, logits: Tensor) -> Tensor:
    if logits.ndim != 2 or not 1 <= logits.shape[1] <= MAX_VOCAB:
        raise ValueError(f"{name} must have shape [rows, 1 to {MAX_VOCAB} tokens], not {list(logits.shape)}")
    if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{name} must be float32, float16 or bfloat16, not {logits.dtype}")
    return with_contiguous_rows(logits.detach())


def _validate_uniform(uniform: Tensor, shape: tuple[int, ...], logits: Tensor) -> Tensor:
    if uniform.shape != shape:
        raise ValueError(f"uniform must have shape {list(shape)}, not {list(uniform.shape)}")
    return uniform.to(logits.device, torch.float32).contiguous()


def _sampling_tensors(logits: Tensor, *settings: Setting) -> SamplingTensors:
    named = zip(SamplingTensors._fields, settings, strict=True)
    return SamplingTensors(*(to_row_tensor(name, value, logits) for name, value in named))
