"""Sweeps: a measure at every point of a grid of settings, saved as it goes. Start at `api.py`."""
