"""Corpora: reading them, counting them and asking what goes with a context."""
