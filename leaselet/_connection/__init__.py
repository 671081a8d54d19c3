"""A client's shell: its streams, its threads, and finding its cluster."""
