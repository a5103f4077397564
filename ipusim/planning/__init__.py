"""Chooses how an op is split over tiles and over time."""
