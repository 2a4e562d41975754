"""What is computed without running a model: traffic, cache misses, predicted speed and fit."""
