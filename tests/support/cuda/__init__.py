"""A stand-in CUDA runtime, driver and NVML, on which torch's real allocator runs with no card."""
