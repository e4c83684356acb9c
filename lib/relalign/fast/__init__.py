"""Speed-ups for the CPU and for CUDA."""
