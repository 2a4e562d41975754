"""Studies made of many runs: sweeps, tuning, the quality study and the scorecard."""
