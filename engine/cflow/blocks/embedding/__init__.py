"""The embedding, which turns a token's id into a vector."""
