"""Parts of a state that each rank has for itself."""


class PerHost:
    """Marks a part of the state that each rank has for itself."""
