"""A node's blobs. `fetches` decides, with no I/O; `cache` carries out."""
