"""One node's leases, free of I/O. Private: programs import `leaselet`."""
