"""`reinforce`, `a2c` and `ppo` are each one update. The other modules are what they share."""
