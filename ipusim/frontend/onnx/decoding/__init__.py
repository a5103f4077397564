"""The parts of `OnnxDecoder`: an export's inputs and nodes, its weights, and the check that it suits a fixed cache."""
