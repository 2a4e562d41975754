"""What the workbench knows: its settings, the models that they stand for, and their results."""
