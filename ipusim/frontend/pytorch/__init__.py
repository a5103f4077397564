"""PyTorch modules, through PyTorch's own exporter. Only `api` can be imported without PyTorch."""
