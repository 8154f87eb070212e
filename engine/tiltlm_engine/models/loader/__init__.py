"""Loading: transformers checkpoints, LoRA adapters, and the weights of the native model."""
