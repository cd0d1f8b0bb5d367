"""How a build fails."""


class BuildError(Exception):
    """A build that cannot go on. The message gives the remedy."""
