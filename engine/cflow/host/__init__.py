"""This computer: usable cores, caches, memory limit, instruction set and files."""
