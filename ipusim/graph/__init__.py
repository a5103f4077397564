"""The tile graph: variables mapped to tiles, views of them, compute sets and programs."""
