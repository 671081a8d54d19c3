"""Placement across nodes, and the head. Private: programs import `leaselet`."""
