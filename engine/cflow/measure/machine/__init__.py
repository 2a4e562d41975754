"""Measuring this computer."""
