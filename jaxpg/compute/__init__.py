"""How work is laid out for the machine. Nothing here knows about reinforcement learning."""
