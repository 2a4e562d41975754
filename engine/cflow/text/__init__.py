"""From text to tokens and back: tokenizers, prompts, chat and corpora."""
