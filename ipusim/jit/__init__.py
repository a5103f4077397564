"""Writes kernels as LLVM's text, compiles them for the host, and launches them. It knows nothing of tiles."""
