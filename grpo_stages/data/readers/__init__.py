"""Readers that turn files, data sets and generated tasks into rows."""
