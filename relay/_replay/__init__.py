"""Stopping, changing and answering calls: intercepts, budgets and replay."""
