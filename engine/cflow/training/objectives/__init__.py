"""Terms that training can add to the loss."""
