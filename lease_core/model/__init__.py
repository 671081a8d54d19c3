"""The values that all parts share: leases, nodes, resources, jobs and so on. Free of I/O."""
