"""Tables, plots and HTML pages of a model's held-out metrics."""
