"""Requests, and the state of the sequences that serve them."""
