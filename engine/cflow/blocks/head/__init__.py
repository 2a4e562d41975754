"""The output head, which gives the logits."""
