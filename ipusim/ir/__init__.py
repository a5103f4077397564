"""The operator graph: what a model computes, as primitives on values, with no tiles."""
