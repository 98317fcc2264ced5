"""What a verification found."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["agrees", "differs", "could not run"]
EXIT_CODES: dict[Verdict, int] = {"agrees": 0, "differs": 1, "could not run": 2}


@dataclass(frozen=True)
class Check:
    """One comparison. `error` is relative to the largest value; None if nothing could be run."""

    backend: str
    case: str
    error: float | None
    limit: float
    detail: str = ""

    @property
    def verdict(self) -> Verdict:
        if self.error is None:
            return "could not run"
        return "agrees" if self.error <= self.limit else "differs"


@dataclass
class Verification:
    reference: str
    checks: list[Check] = field(default_factory=list)
    not_available: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks}
        if "differs" in verdicts:
            return "differs"
        return "agrees" if verdicts == {"agrees"} else "could not run"

    def to_dict(self) -> dict[str, Any]:
        checks = [{**asdict(check), "verdict": check.verdict} for check in self.checks]
        return {"verdict": self.verdict, **asdict(self), "checks": checks}
