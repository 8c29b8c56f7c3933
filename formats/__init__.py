"""Readers and writers of user files: images, tables, judgments, annotations and exports."""
