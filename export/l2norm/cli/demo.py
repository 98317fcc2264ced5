"""`l2norm demo`."""

from dataclasses import asdict

from l2norm.cli import options
from l2norm.cli.output import print_json, print_table, progress
from l2norm.cli.report import print_report


def demo(as_json: options.Json = False) -> None:
    """Export a small model, and time it with and without the kernel.

    The model is a NetVLAD head with random weights. Nothing is downloaded.

    \b
    Example:
      l2norm demo
    """
    with progress("Loading PyTorch") as step:
        from l2norm.demo import FEATURE_MAPS, run

        report, results = run(step)
    if as_json:
        print_json({**report.to_dict(), "routes": [asdict(result) for result in results]})
        return
    print_report(report, "fused")
    print_table(
        f"NetVLAD on {list(FEATURE_MAPS)} feature maps, ONNX Runtime, one thread",
        ("file", "error against PyTorch", "time", "speed-up", "verdict"),
        (
            (
                *(r.route, f"{r.error:.1e}", f"{r.seconds * 1e3:.2f} ms", f"{r.speed_up:.2f}x"),
                "" if r is results[0] else r.verdict,
            )
            for r in results
        ),
    )
