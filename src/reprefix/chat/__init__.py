"""The neutral form of a request and its reply, shared by every API format."""
