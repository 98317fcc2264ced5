"""Check a model on every back end at hand, against its original or its own fallback."""

from l2norm.verify.results import Check, Verification
from l2norm.verify.verification import verify

__all__ = ["Check", "Verification", "verify"]
