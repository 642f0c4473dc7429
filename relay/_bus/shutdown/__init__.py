"""Delivers the remaining events when the process exits, execs or is killed."""
