"""Jobs, from submission to exit code."""
