"""Table readers and writers for every supported file format."""
