"""What this machine can run, and the fix for what it cannot."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Literal

from l2norm import trt
from l2norm.extras import install_command, requirements
from l2norm.native import cpu, cuda

# "missing" is an optional part; "broken" is one that is installed and does not work.
Status = Literal["ok", "missing", "broken"]

# Distribution -> the extra that brings it. They all unpack into one folder, onnxruntime/.
_ONNX_RUNTIMES = {
    "onnxruntime": "cpu",
    "onnxruntime-gpu": "gpu",
    "onnxruntime-training-cpu": "train",
}
_NEEDS_A_GPU = "needs an NVIDIA GPU and its driver"


@dataclass(frozen=True)
class Finding:
    part: str
    status: Status
    found: str
    fix: str = ""


def examine() -> list[Finding]:
    versions = ", ".join(f"{name} {_version(name)}" for name in ("l2norm", "onnx", "onnx-ir"))
    return [
        Finding("Python", "ok", f"{platform.python_version()} on {platform.machine()}, {versions}"),
        _cpu_kernels(),
        _onnx_runtime(),
        _extra("PyTorch export", "torch"),
        _training_api(),
        *([] if sys.platform == "darwin" else [*_cuda(), *_tensorrt()]),  # macOS has no CUDA.
    ]


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _cpu_kernels() -> Finding:
    try:
        default, *others = cpu.instruction_sets()
    except (OSError, ValueError) as error:
        return Finding("CPU kernels", "broken", str(error), "reinstall l2norm with pip")
    return Finding(
        "CPU kernels", "ok", default + (f" (also {', '.join(others)})" if others else "")
    )


def _onnx_runtime() -> Finding:
    part = "ONNX Runtime"
    names = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    found = ", ".join(f"{name} {_version(name)}" for name in names)
    if not names:
        return Finding(part, "missing", "not installed", install_command("cpu"))
    extra = _ONNX_RUNTIMES.get(names[-1], "cpu")
    reinstall = f"pip uninstall -y {' '.join(names)}, and then {install_command(extra)}"
    if len(names) > 1:
        return Finding(part, "broken", f"{found} overwrite each other's files", reinstall)
    try:
        providers = _run_one_node()
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        return Finding(part, "broken", f"{found} cannot run the kernel: {error}", reinstall)
    return Finding(part, "ok", f"{found} runs the kernel; providers: {', '.join(providers)}")


def _run_one_node() -> list[str]:
    import numpy as np
    import onnx.parser
    import onnxruntime

    from l2norm import ort, spec

    # Without a fallback function, so that only the kernel can run it.
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13, "{spec.DOMAIN}": {spec.VERSION}]> '
        f"probe (float[2] x) => (float[2] y) {{ y = {spec.DOMAIN}.{spec.FORWARD}(x) }}"
    )
    session = ort.session(model, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": np.array([3, 4], np.float32)})
    if not np.allclose(y, [0.6, 0.8]):
        raise ArithmeticError(f"[3, 4] gave {y}")
    return onnxruntime.get_available_providers()


def _extra(part: str, extra: str) -> Finding:
    """The packages of one of our extras, against the versions that it asks for."""
    fix = install_command(extra)
    status: Status = "ok"
    found = []
    for requirement in requirements(extra):
        if not (version := _version(requirement.name)):
            return Finding(part, "missing", f"{requirement.name} is not installed", fix)
        found.append(f"{requirement.name} {version}")
        if not requirement.specifier.contains(version, prereleases=True):
            status, found[-1] = "broken", f"{found[-1]} (needs {requirement.specifier})"
    return Finding(part, status, ", ".join(found), "" if status == "ok" else fix)


def _training_api() -> Finding:
    finding = _extra("ONNX Runtime training API", "train")
    fix = "install l2norm's 'train' extra in an environment of its own, with Python 3.12 or older"
    return replace(finding, fix=fix) if finding.fix else finding


def _cuda() -> Iterator[Finding]:
    if not cuda.is_built():
        yield Finding("CUDA kernels", "missing", "not built", cuda.REMEDY)
    elif (obstacle := cuda.why_unavailable()) == cuda.NO_GPU:
        yield Finding("CUDA kernels", "missing", "built, but there is no GPU", _NEEDS_A_GPU)
    elif obstacle:
        fix = (
            "update NVIDIA's driver, or install l2norm from source, with an nvcc that is no newer "
            "than the driver and with CUDAARCHS set for this GPU"
        )
        yield Finding("CUDA kernels", "broken", f"built, but cannot run: {obstacle}", fix)
    else:
        yield Finding("CUDA kernels", "ok", "built for this GPU and driver")
    if devices := cuda.devices():
        names = ("{} (sm_{}{})".format(device.name, *device.capability) for device in devices)
        yield Finding("GPU", "ok", ", ".join(names))
    else:
        yield Finding("GPU", "missing", "none found", _NEEDS_A_GPU)


def _tensorrt() -> Iterator[Finding]:
    if not (version := trt.installed()):
        yield Finding("TensorRT", "missing", "not installed", install_command("tensorrt"))
    elif obstacle := trt.why_unavailable(plugin=False):
        yield Finding("TensorRT", "ok", f"{version}; engines cannot run here: {obstacle}")
    elif trt.why_unavailable():
        yield Finding("TensorRT", "ok", f"{version}; only engines without our plugin can run here")
    else:
        yield Finding("TensorRT", "ok", version)
    if trt.has_library():
        yield Finding("TensorRT C++ plugin", "ok", "built")
    else:
        yield Finding("TensorRT C++ plugin", "missing", "not built", trt.LIBRARY_REMEDY)
