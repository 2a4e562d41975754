"""The block through which a layer reads its own embedding of the token."""
