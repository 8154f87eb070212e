"""Text corpora for NIWF and PPMI: loading, token counts, and phrase search."""
