"""Pure functions from results to answers: words, plain SVG and the numbers behind them."""
