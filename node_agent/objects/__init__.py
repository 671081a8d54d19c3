"""A node's blobs on disk. `core/pull_manager.py` decides what to fetch."""
