"""Recipes, training snapshots, and the stored form of trained models."""
