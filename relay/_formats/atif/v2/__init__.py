"""Translates between ATIF v2.0 records and the v1.7 documents that Relay reads and builds."""
