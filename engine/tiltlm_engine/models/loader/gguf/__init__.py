"""GGUF, the file format of llama.cpp: a file's config, tensors and tokenizer as transformers would have them."""
