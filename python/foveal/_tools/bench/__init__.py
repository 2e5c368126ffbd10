"""foveal bench."""
