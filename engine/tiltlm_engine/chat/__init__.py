"""How chat models mark reasoning and tool calls: detecting a model's format, parsing it, and constraining calls."""
