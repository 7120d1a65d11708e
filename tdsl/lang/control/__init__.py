"""Python's loops and branches on traced values, and the four explicit forms."""
