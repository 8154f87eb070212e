"""Resumable batch jobs: a file of requests in, JSON Lines records out. docs/batch.md has the rules."""
