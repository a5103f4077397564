"""Spreads a program over chips, micro-batches and replicas."""
