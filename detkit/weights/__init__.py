"""Where a model gets its weights from, and the file that it keeps them in."""
