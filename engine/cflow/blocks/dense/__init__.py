"""The dense feed-forward network (FFN)."""
