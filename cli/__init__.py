"""The command line, which parses arguments, calls the client and prints the results."""
