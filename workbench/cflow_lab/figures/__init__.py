"""Pure functions from results to SVG, HTML or a Plotly figure as a dict."""
