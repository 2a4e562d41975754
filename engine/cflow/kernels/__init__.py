"""The compiled code: a small vector layer, and the kernels written on top of it."""
