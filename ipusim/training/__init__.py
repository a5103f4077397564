"""Training on the tiles: forward pass, loss, backward pass and update as one program."""
