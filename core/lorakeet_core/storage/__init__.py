"""What is kept outside a process: state files, S3 buckets and the archive."""
