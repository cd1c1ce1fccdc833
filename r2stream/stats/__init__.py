"""The mergeable state, its compiled kernels, and the figures read from it."""
