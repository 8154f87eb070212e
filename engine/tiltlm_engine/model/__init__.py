"""Running a model: our own forward pass over a paged cache, or transformers' generate."""
