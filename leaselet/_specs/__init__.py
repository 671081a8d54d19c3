"""Turns what a user wrote, in options and files, into requests."""
