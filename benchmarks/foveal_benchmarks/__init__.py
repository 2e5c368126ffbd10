"""The benchmarks that are not in Foveal's wheel. `foveal` runs each as a command of its own."""
