"""The few widgets that ipywidgets lacks."""
