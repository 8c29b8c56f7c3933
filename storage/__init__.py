"""Access to objects and source files in directories and S3 buckets."""
