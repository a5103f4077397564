"""The primitives. Each file has one's result shapes, gradient, plan and compute sets."""
