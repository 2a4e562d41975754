"""Studies made of many runs: the claims and their scorecard, sweeps, and the study of quality."""
