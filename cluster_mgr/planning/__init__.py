"""Sharing a full cluster."""
