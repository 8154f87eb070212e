"""Classifier-free guidance, which steers away from what a second context would write."""
