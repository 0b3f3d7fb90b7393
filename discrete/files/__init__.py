"""Saving, loading and exporting."""
