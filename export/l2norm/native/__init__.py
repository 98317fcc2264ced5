"""The native libraries and their C ABI."""

from l2norm.native.abi import Problem, check, describe
from l2norm.native.libraries import find_library, require_library

__all__ = ["Problem", "check", "describe", "find_library", "require_library"]
