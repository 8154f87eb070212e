"""A scheduled step in, logits out."""
