"""Speculative decoding: guessing the next tokens, and checking them in one step."""
