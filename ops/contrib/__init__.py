"""Lowerings of the operators of other domains. Every file here is imported."""
