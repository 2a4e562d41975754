"""LFM2's gated short convolution."""
