"""Nearest-neighbour search by name, by file and by region."""
