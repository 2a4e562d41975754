"""What is computed and never measured: a model's bytes, its cache misses, and the cost model."""
