"""The errors that perturbax raises."""


class PerturbaxError(Exception):
    """Base of every error that perturbax raises."""


class InputError(PerturbaxError, ValueError):
    """An argument, a state or a user's file cannot be used as given."""
