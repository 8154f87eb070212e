"""PPLM's gradient steps, for all its rows of a batch at once. docs/pplm.md has the mathematics."""
