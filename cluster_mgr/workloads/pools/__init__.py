"""Splits room between elastic pools."""
