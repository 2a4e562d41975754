"""`recommend`: the settings that run a model fastest, within limits on its RAM and its quality."""
