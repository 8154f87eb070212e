"""PPLM, whose gradient steps serve all its rows of a batch at once. docs/pplm.md has the mathematics."""
