"""Attribute heads: their file, their training data and their fit."""
