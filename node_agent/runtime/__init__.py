"""Starts, watches and ends a node's processes, as its state machine orders."""
