"""Training. This is the only part of cflow that imports torch."""
