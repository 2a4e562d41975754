"""Training. Only this folder, and the blocks' code that it calls, import torch."""
