"""Patches for HTTP clients, frameworks, servers and pools."""
