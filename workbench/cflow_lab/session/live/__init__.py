"""The live run: engines that stay open, to be timed or to write."""
