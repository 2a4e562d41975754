"""Gated DeltaNet, the mixer in most layers of Qwen3-Next and Qwen3.5."""
