"""The head process."""
