"""Claims 10 to 19: three related designs against the memory wall, tested on the same engine."""
