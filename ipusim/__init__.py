"""A simulator of Graphcore-style IPUs."""
