"""Operations that are written with primitives, some with a gradient of their own."""
