"""Steering vectors: their files, the packaged ones, and training."""
