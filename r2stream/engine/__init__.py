"""Applying deltas, committing them, and knowing which windows are due."""
