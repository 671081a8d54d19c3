"""Services: groups of commands that are kept running, and replaced in turn."""
