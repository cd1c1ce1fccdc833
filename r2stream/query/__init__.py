"""Reading a state: windows, results and explanations."""
