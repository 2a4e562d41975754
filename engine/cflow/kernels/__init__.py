"""The compiled kernels, written on the vector layer in `simd/`. Read `reference.py` first."""
