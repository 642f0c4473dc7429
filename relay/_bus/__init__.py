"""Delivers events from the threads that emit them to each subscription."""
