"""The job that moves rows from sources to results."""
