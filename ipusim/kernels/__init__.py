"""What tiles compute. Each kernel has its arithmetic and its cost side by side."""
