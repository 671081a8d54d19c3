"""The head's state machine: its nodes, its queues, its answers and its history. Free of I/O."""
