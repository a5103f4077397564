"""`ipusim.tune`: the search for the best configuration of a model."""
