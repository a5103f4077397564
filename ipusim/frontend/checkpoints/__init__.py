"""Hugging Face checkpoints of decoders: their configs and files, and the operator graph of one step."""
