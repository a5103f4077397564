"""The public `Graph`, on which each operation is planned and put on tiles at once. It builds every tile graph."""
