"""Records an update once and replays it: a CUDA graph on a GPU, a compiled tape on the CPU."""
