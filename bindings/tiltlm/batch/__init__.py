"""Batch jobs: rows in as people save them, records out as they finish. docs/batch.md has the rules."""
