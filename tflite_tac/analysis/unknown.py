"""How one step of an analysis says that it has no answer."""


class Unknown(Exception):
    """Raised with the reason. An analysis of a whole graph leaves such an answer out instead."""


class Misfit(Unknown):
    """There is no answer, because the op can't run on inputs of these sizes."""


class Malformed(Misfit):
    """There is no answer, because the op's operands and options do not fit each other."""
