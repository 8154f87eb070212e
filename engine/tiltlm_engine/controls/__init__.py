"""A file or a folder for each method. Nothing is imported here, so that a method's `params` load without torch."""
