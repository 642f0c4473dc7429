"""The store: a directory of compressed logs, and an index that can be rebuilt from them."""
