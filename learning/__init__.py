"""Learning algorithms on feature blocks. They take and return arrays, and do no I/O."""
