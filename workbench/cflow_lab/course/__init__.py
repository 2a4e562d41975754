"""The course: its exercises, the user's own copy of its notebooks, and what a class hands in."""
