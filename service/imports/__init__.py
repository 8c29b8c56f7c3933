"""Import, undo and erasure of judgments, features and annotations."""
