"""Finds where a model overflows, makes a NaN or loses precision."""
