"""How a rule says that it does not fit an op."""


class Declined(Exception):
    """Raised by a rule, or by the builder on its behalf, with the reason why it does not fit."""
