"""The compiled drivers: they split a job into cache blocks, build indirection buffers, and call the microkernels."""
