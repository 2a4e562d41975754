"""The formats in which weights are stored."""
