"""The detector and its parts. They take whole padded batches, and never loop over images."""
