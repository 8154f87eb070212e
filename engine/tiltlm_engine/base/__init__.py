"""Utilities for every layer: errors, field validation, and reading and writing files."""
