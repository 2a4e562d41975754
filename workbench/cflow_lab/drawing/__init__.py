"""What all views draw with: plotly charts, SVG diagrams, tables and numbers as text."""
