"""Measures of generated text. docs/evaluation.md defines them."""
