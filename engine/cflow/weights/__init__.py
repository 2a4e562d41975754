"""Weights, from wherever they are kept to the tiles that the engine reads."""
