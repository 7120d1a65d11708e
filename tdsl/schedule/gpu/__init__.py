"""Plans for a GPU: a tile is a block of threads, and local buffers are its shared memory."""
