"""The KV cache: its pages, who holds them, and the index of prefixes."""
