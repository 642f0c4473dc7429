"""Platform differences, threads, errors and other utilities that do not depend on events."""
