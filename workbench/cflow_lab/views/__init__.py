"""A folder for each tab, and in it a file for each view: its question, figure and controls."""
