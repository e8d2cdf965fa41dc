"""CPU properties, resource limits, the thread pool, atomics, the work queue, JIT options and the compile cache."""
