"""foveal race: the steps of a server, on Foveal and on the kernels that servers run."""
