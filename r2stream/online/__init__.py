"""Accumulators and array functions."""
