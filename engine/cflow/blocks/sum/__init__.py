"""The sum that updates the residual stream."""
