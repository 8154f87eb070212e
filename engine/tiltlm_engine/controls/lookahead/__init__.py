"""Look-ahead, which runs the likeliest next tokens and lets a head judge each."""
