"""Decides markers, lifetimes and pings from the reuse seen so far. No I/O; time is an argument."""
