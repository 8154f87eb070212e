"""The assets that controls use, and their files: corpora, lexicons, classifier heads and steering vectors."""
