"""Nearest-neighbour search over placements."""
