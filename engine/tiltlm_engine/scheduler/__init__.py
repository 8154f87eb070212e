"""Decides what runs in each step: the queue, admission, preemption and budgets. It holds no tensors."""
