"""A workbench without its widgets: the settings, the store of results, and its jobs."""
