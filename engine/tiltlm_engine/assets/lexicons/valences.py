"""The former home of these names."""

from tiltlm_engine.assets.lexicons.lexicon import DIRECTIONS, NEUTRAL, token_valences  # noqa: F401
