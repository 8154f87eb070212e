"""Our own forward pass, and a short description of each family of models that it runs."""
