"""The norm with which every block starts."""
