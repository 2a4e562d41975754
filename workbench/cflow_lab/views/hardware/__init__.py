"""This computer, and others."""
