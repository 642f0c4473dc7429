"""Codecs for the providers' payloads, and their prices."""
