"""Parsers and data types for similarity judgments: answers and ratings."""
