"""When and where a request goes."""
