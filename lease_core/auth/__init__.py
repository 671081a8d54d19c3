"""The cluster's token, and TLS."""
