"""What the Triton kernels are handed. On the device each tensor is a pointer."""

from typing import Any, NamedTuple


class Inputs(NamedTuple):
    vocab: Any
    clean: Any  # [B, V]
    clean_stride: Any
    steered: Any  # [B, V]; read only for a pair
    steered_stride: Any
    gm_scale: Any  # [B]; read only for a pair
    table: Any  # this and the next five are a BiasRows
    table_stride: Any
    rows: Any
    scale: Any
    once: Any
    used: Any
    temperature: Any  # [B]
    top_k: Any  # [B]
    top_p: Any  # [B]


class Summary(NamedTuple):
    """What the scan leaves for the finish. A lane is one distribution: a row has one, or two for a pair."""

    group_max: Any  # [lanes, tiles * TILE / GROUP]
    tile_max: Any  # [lanes, tiles]
    tile_mass: Any  # [lanes, tiles], relative to the tile's maximum; written only for rows with no top-k
    best_groups: Any  # [lanes, SMALL_K]; the finish's own scratch


class Choice(NamedTuple):
    valence: Any  # [B, V]
    valence_stride: Any
    direction: Any  # [B]
    min_change: Any  # [B]
    ids: Any  # [B]; receives the candidate that won
