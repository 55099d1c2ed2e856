"""The stages in the forms that XLA runs fastest: tiles, early exits, and groups under `vmap`."""
