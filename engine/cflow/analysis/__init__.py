"""What is computed without running a model: traffic and cache misses."""
