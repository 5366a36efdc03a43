"""Our own log record, and a reader for each foreign format."""
