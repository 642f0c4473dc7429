"""Snapshots of Python values as JSON."""
