"""Giving a pretrained model a delay, and repairing the damage in closed form."""
