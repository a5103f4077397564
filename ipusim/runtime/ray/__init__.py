"""Tile groups in Ray actors: starting or joining Ray, placing the actors, and driving them."""
