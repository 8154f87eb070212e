"""Who runs in a step: the queue, admission, preemption and budgets. It holds no tensors."""
