"""The front end: from a model and its inputs to an operator graph."""
