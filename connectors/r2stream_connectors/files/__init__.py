"""Files, folders, globs and pipes."""
