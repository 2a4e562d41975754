"""A matrix on its own."""
