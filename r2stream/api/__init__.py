"""The ways in from Python that take tables."""
