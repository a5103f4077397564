"""Reverse-mode differentiation of an operator graph."""
