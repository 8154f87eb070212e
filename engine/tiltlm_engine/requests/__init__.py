"""Requests, their results and limits, and the state of a running sample."""
