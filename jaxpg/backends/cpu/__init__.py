"""Native kernels for a CPU: a traced function of one sample, as vector code with one per lane."""
