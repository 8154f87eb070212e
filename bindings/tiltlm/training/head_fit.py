"""The old import path of these names."""

from tiltlm.training.heads import check_labels, fit, mean_states, one_spelling, set_aside

__all__ = ["check_labels", "fit", "mean_states", "one_spelling", "set_aside"]
