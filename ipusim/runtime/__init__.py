"""Tile groups, the one executor, and the backends that hold them."""
