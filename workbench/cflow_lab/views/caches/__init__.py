"""What a token reads, where it misses the caches, and what tiles change."""
