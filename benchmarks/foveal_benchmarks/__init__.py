"""The benchmarks that are not in Foveal's wheel. `foveal bench` runs each as a command of its own."""
