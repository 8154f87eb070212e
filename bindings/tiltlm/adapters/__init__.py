"""Code shared by the logits processors for transformers, vLLM and SGLang."""
