"""The algorithms, each a short file that wires the shared stages together."""
