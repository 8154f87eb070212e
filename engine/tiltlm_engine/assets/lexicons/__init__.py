"""Valence lexicons: how pleasant each word is, from 0 to 1."""
