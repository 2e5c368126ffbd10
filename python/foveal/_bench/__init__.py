"""The workloads, the contenders and the timing of `foveal bench`."""
