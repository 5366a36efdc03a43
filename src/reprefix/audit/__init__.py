"""Reads logs, and reports hit rates and each miss's cause, place, cost and fix."""
