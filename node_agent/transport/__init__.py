"""The agent's end of its clients' links."""
