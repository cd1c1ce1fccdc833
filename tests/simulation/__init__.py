"""The real job, under a scripted clock, sources and sinks. docs/simulations.md says what is checked."""
