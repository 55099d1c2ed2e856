"""Prints plain JAX's steps per second on the headline workload, split over two CPU devices.

CPU devices are made when JAX starts, so this needs a process of its own.
"""

import jax

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    from benchmarks.workloads import HEADLINE

    plain = HEADLINE.plain(jax.sharding.Mesh(jax.devices(), ("envs",)))
    print(HEADLINE.measure({"plain": plain}, rounds=3)["plain"]["rate"])
