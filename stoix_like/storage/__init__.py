"""What is kept on a disk or in a bucket, and how it survives a crash."""
