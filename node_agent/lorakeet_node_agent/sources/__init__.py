"""Where owners keep their adapters: a folder, the hub, an S3 prefix or an archive on the web."""
