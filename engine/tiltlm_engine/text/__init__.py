"""The vocabulary, detokenising and stop strings."""
