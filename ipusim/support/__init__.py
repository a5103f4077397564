"""Plumbing that every part may use: files, progress, checks of arguments, and the host's memory."""
