"""What the primitives share when they append compute sets."""
