"""The public calls and classes, and how their arguments become flat options."""
