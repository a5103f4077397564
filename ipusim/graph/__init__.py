"""The tile graph as plain data: variables mapped to tiles, and compute sets in the order of a program."""
