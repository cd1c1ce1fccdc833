"""Batches, sources and sinks: what a connector builds on."""
