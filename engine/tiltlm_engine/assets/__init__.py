"""What controls steer by: corpora, lexicons and heads, and their files."""
