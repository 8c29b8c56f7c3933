"""The use cases: one function for each operation that a user can request."""
