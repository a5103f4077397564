"""Generating text with a decoder whose cache stays on the chips."""
