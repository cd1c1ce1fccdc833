"""Synthetic streams for `r2stream demo`."""
