"""What runs behind the screen: the decoder, and jobs that can be cancelled."""
