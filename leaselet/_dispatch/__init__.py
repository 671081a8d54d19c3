"""Decides a client's leasing, batching and retries, with no I/O. Private: import from `leaselet`."""
