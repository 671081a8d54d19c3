"""Places actors, and moves them with their state."""
