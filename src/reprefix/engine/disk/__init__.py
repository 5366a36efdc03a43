"""The cache's second tier: KV pages and leases in a folder, where they outlive eviction and restarts."""
