"""The head's pass over a full cluster: who is served, who is owed room, and who gives it up. Free of I/O."""
