"""Logits in, tokens out. It runs no model."""
