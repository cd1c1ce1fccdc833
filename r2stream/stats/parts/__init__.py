"""The parts of a state. Each module here has a `PART`, and is found by being here."""
