"""The course: its exercises, and the user's own copy of its notebooks."""
