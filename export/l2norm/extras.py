"""The packages that each extra of the installed l2norm asks for on this machine."""

from importlib import metadata

from packaging.requirements import Requirement


def requirements(extra: str) -> list[Requirement]:
    return [
        requirement
        for requirement in map(Requirement, metadata.requires("l2norm") or ())
        if (marker := requirement.marker)
        and marker.evaluate({"extra": extra})
        and not marker.evaluate({"extra": ""})
    ]


def install_command(extra: str) -> str:
    """It names the packages, because a wheel's user has no checkout and l2norm is not on PyPI."""
    try:
        packages = [f"{each.name}{each.specifier}" for each in requirements(extra)]
    except metadata.PackageNotFoundError:  # It runs from a checkout, or in a frozen application.
        packages = [f".[{extra}]"]
    return " ".join(["pip install", *(f'"{package}"' for package in packages)])
