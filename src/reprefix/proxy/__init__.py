"""`reprefix proxy`: forwards calls to a provider, with the changes that make its cache hit."""
