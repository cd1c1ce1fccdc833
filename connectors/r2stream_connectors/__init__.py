"""Sources and sinks. r2stream finds them by URL scheme, through entry points."""
