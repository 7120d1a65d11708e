"""Plans for the host: a tile is a thread's unit of work, and local buffers stay in its cache."""
