"""Which blobs the cluster keeps, and where copies are. Free of I/O."""
