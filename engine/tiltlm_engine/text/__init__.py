"""Tokens as text: the vocabulary, detokenising and stop strings."""
