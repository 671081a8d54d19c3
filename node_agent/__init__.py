"""The agent process. Private: programs import `leaselet`."""
