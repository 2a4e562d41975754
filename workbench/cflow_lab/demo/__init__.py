"""The first screen as one HTML file, whose knobs pick from results that were recorded."""
