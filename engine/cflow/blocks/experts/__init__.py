"""A mixture of experts: a router, and many small FFNs."""
