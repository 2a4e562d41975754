"""A workbench without its widgets: the settings, the store of results, and the jobs that fill it."""
