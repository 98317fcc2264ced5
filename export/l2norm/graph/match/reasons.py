"""Why a normalisation is left as it is, and whether its user needs to act."""


class MismatchError(Exception):
    """A chain is not the operator's formula. The message is a bare cause or a whole reason."""


def other_formula(cause: str) -> str:
    """The reason for something that only resembles an L2 normalisation."""
    return f"{cause}, so this is not an L2 normalisation. Nothing to do."


def fixable(cause: str, remedy: str) -> str:
    """The reason for a normalisation that the user can make fusable."""
    return f"{cause}. To fuse it, {remedy}."


def with_advice(reason: str) -> str:
    """Add "Nothing to do" to a bare cause. A whole reason, ending in a full stop, is kept."""
    return reason if reason.endswith(".") else f"{reason}. It runs as before. Nothing to do."


def other_order(order: object) -> str:
    """The reason for a norm whose p is not 2."""
    return other_formula(f"the norm has p={order}")
