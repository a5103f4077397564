"""What-if studies: estimates over a grid of options, dimensions and values of the target."""
