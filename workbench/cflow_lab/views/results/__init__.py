"""The settings that were tried, a race between two of them, and ways to take them away."""
