"""Terminal output of runs, for the console and the commands."""
