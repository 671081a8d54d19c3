"""The agent's state machine. Free of I/O."""
