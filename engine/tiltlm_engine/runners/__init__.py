"""A `Schedule` in, logits out."""
