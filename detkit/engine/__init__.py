"""The training loop and the entry points that put everything together."""
