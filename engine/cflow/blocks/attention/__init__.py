"""Attention, with RoPE and a KV cache."""
