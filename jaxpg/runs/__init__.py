"""Runs that last: their directory, checkpoints and metrics, and the loop that writes them."""
