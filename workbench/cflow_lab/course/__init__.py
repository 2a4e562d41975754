"""The course: its exercises, the user's own copy of its notebooks, and the chart of a class."""
