"""The tile sizes and argument tuples of the Triton sampling kernels. On the device each tensor is a pointer."""

from typing import Any, NamedTuple

import triton.language as tl

GROUP = tl.constexpr(64)  # adjacent tokens, of which the scan keeps the maximum
TILE = tl.constexpr(4096)  # tokens of one scan program
SMALL_K = tl.constexpr(64)  # the largest top-k that needs only the group maxima
BINS = tl.constexpr(1024)  # of the histogram of scores


class Inputs(NamedTuple):
    vocab: Any
    clean: Any  # [B, V]
    clean_stride: Any
    steered: Any  # [B, V]; read only for a pair
    steered_stride: Any
    gm_scale: Any  # [B]; read only for a pair
    table: Any  # this and the next six are a BiasRows
    table_stride: Any
    rows: Any
    scale: Any
    once: Any
    used: Any
    allowed: Any
    temperature: Any  # [B]
    top_k: Any  # [B]
    top_p: Any  # [B]
    min_p: Any  # [B]
    masked: Any  # nonzero if `allowed` is to be read


class Workspace(NamedTuple):
    """Buffers between the kernels. A `dist_id` is one distribution: a row has one, or two in `sample_pair`."""

    group_max: Any  # [dists, tiles * TILE / GROUP]
    best_groups: Any  # [dists, SMALL_K]; scratch of `sample_kernel`
    # Each [dists, tiles], for rows with a large k or none:
    tile_max: Any
    tile_min: Any  # the least of its groups' maxima
    tile_mass: Any  # relative to the tile's maximum
    # For rows that need a histogram or a shortlist:
    histogram: Any  # [dists, BINS]
    cutoff_bin: Any  # [dists]: the bin that holds the cutoff
    shortlist: Any  # [dists, tiles, TILE]: scores, in id order. Little of it is ever written
    shortlist_len: Any  # [dists, tiles]
    kept_mass: Any  # [dists, tiles]: the mass of the surviving tokens that are not in the shortlist


class ValenceArgs(NamedTuple):
    valence: Any  # [B, V]
    valence_stride: Any
    direction: Any  # [B]
    min_change: Any  # [B]
    ids: Any  # [B]; receives the candidate that won
