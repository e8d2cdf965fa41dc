"""The convolution policy that compiler/ and kernels/ share: window geometry, tile choice and the cost model.

Every function is plain Python on numbers and tuples. Importing `jittable` makes them callable from compiled code too.
"""
