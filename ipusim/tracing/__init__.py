"""The builder that lowerings and passes use: it collects ops, and works out constants on the host."""
