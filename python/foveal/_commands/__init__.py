"""One module for each command of the command line, with add_arguments(parser) and run(args)."""
