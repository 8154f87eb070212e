"""Look-ahead, which runs the model on the top-k next tokens and scores each with a classifier head."""
