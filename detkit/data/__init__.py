"""From files on disk to checked batches. Everything here runs on the CPU."""
