"""Loading: checkpoints in safetensors or GGUF, LoRA adapters, the native model's weights, and their cache."""
