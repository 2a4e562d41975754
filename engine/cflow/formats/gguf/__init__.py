"""llama.cpp's GGUF files: the header, the spec, the tensors and the tokenizer."""
