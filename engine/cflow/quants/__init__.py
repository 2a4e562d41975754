"""The formats in which weights are stored: one file each, and the table in `formats.py`."""
