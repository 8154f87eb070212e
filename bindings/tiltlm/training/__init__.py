"""Trains classifier heads and steering vectors for the engine's model, and reads their data."""
