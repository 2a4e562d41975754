"""The exercises in which a student writes a function. `trial.py` has what they share, and each of
the other files judges one kind of function."""
