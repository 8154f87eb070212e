"""Reads a bag of words."""

from tiltlm_engine.assets.word_lists import read_words as bag_words

__all__ = ["bag_words"]
