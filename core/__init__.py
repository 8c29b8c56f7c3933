"""Errors, schemas, settings, limits and other definitions that every layer shares."""
