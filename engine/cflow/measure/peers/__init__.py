"""Other engines, timed on the same weights."""
