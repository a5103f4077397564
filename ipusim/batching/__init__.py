"""Follows the batch through a model, so that micro-batches and replicas can each take a part of it."""
