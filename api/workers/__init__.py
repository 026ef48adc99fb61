"""Worker processes, which do all the work that grows with a request."""
