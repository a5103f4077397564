"""Profiles, and ways to show them. They know nothing of graphs or schedules."""
