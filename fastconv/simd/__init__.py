"""The tile type and the vector intrinsics: arithmetic, loads and stores, cross-lane operations and transcendentals."""
