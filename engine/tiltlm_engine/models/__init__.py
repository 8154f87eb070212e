"""The native model: shared layers, a builder for each family, and the loader of weights."""
