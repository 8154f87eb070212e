"""Training heads and steering vectors for the engine's model, and reading their data."""
