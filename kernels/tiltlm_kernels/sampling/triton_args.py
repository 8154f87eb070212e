"""What the Triton kernels are handed. On the device each tensor is a pointer."""

from typing import Any, NamedTuple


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


class Summary(NamedTuple):
    """What the passes leave for the finish. A lane is one distribution: a row has one, or two for a pair."""

    group_max: Any  # [lanes, tiles * TILE / GROUP]
    best_groups: Any  # [lanes, SMALL_K]; the finish's own scratch
    # Each [lanes, tiles], for rows with a large k or none:
    tile_max: Any
    tile_floor: Any  # the least of its groups' maxima
    tile_mass: Any  # relative to the tile's maximum
    # For rows that search for their cut:
    histogram: Any  # [lanes, BINS]
    edge: Any  # [lanes]
    listed: Any  # [lanes, tiles, TILE]: scores, in id order. Little of it is ever written
    tile_listed: Any  # [lanes, tiles]: how many
    tile_sure: Any  # [lanes, tiles]: the mass of the survivors that are not listed


class Choice(NamedTuple):
    valence: Any  # [B, V]
    valence_stride: Any
    direction: Any  # [B]
    min_change: Any  # [B]
    ids: Any  # [B]; receives the candidate that won
