"""Banned phrases."""
