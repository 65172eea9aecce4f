"""Runs and files in object stores. Everything is read and written through a cache on the local disk."""
