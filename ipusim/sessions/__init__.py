"""Sessions, and the compiler and runner that they share."""
