"""The paged KV cache: its tensors, the block allocator and the prefix index."""
