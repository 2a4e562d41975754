"""The Hugging Face hub: the names of its repositories, its client, and its failures."""
