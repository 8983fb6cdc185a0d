"""The demo and the papers' experiments, as the command line runs them."""
