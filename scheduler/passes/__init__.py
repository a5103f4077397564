"""Rewrites of the row of compute sets on one chip."""
