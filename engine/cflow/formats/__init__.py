"""Models in and out: .cflow, .vflow, checkpoints, Hugging Face safetensors and GGUF."""
