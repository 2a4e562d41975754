"""What the current settings cost in quality, and how that can be repaired."""
