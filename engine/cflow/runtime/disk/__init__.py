"""The disk tier: which weights are read, by which threads, and which stay in RAM."""
