"""Finds out what a node may really use."""
