"""The claims of the paper and of three related designs."""
