"""What each wheel's libraries are built for, export and need, read without running them."""

import re
from itertools import filterfalse

import lief
import pytest

from runtime_tests import builds

pytestmark = pytest.mark.wheels

C_ABI = {
    *("l2norm_cpu_forward", "l2norm_cpu_backward", "l2norm_cpu_cosine_similarity"),
    *("l2norm_cpu_mixed_cosine_similarity", "l2norm_cpu_pairwise_cosine_similarity"),
    *("l2norm_cpu_instruction_set", "l2norm_cpu_use_instruction_set", "l2norm_range_parallel_for"),
}
EXPORTS = {
    "l2norm": C_ABI,
    "l2norm_ort": {
        *("RegisterCustomOps", "l2norm_ort_register"),
        *("l2norm_ort_use_float16_kernels", "l2norm_ort_use_instruction_set"),
    },
}
OF_ZIG = {"libcxx", "libcxxabi", "libunwind", "zig"}
every_library = pytest.mark.parametrize("name", EXPORTS)


def library(platform, file, folder):
    return builds.unpacked_wheel(platform, folder) / "lib" / file


def instruction_sets(path):
    return set(re.findall(rb"(avx512|avx2|baseline)\0", path.read_bytes()))


def assert_needs_only_linux(binary):
    system = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux-.*)\.so\.\d")
    assert not list(filterfalse(system.fullmatch, binary.libraries))
    assert not binary.has(lief.ELF.DynamicEntry.TAG.RPATH)
    assert not binary.has(lief.ELF.DynamicEntry.TAG.RUNPATH)


@every_library
def test_macos(name, tmp_path):
    binary = lief.parse(library("macosx_11_0_arm64", f"lib{name}.dylib", tmp_path))
    assert binary.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
    assert binary.header.file_type == lief.MachO.Header.FILE_TYPE.DYLIB
    assert binary.build_version.platform == lief.MachO.BuildVersion.PLATFORMS.MACOS
    assert binary.build_version.minos == [11, 0, 0]
    assert binary.has_code_signature, "Apple silicon loads no code without one"
    # zig also exports its linker's two markers, and libc++'s replaceable new and delete.
    of_zig = re.compile(r"__mh_dylib_header|___dso_handle|__Z(n[wa]m|d[la]Pv).*")
    exported = {symbol.name for symbol in binary.exported_symbols}
    assert set(filterfalse(of_zig.fullmatch, exported)) == {f"_{f}" for f in EXPORTS[name]}
    own_name, system = f"@rpath/lib{name}.dylib", "/usr/lib/libSystem.B.dylib"
    assert {command.name for command in binary.libraries} == {own_name, system}


@every_library
def test_windows(name, tmp_path):
    path = library("win_amd64", f"{name}.dll", tmp_path)
    binary = lief.PE.parse(path)
    assert binary.header.machine == lief.PE.Header.MACHINE_TYPES.AMD64
    assert {entry.name for entry in binary.get_export().entries} == EXPORTS[name]
    part_of_windows = re.compile(r"KERNEL32\.dll|api-ms-win-crt-.*")
    assert not list(filterfalse(part_of_windows.fullmatch, binary.libraries))
    assert instruction_sets(path) == {b"avx512", b"avx2", b"baseline"}


@every_library
@pytest.mark.parametrize(
    ("platform", "machine", "wide_sets"),
    [
        ("manylinux_2_28_x86_64", lief.ELF.ARCH.X86_64, {b"avx512", b"avx2"}),
        ("manylinux_2_28_aarch64", lief.ELF.ARCH.AARCH64, set()),
    ],
)
def test_linux(name, platform, machine, wide_sets, tmp_path):
    path = library(platform, f"lib{name}.so", tmp_path)
    binary = lief.ELF.parse(path)
    assert binary.header.machine_type == machine
    assert {symbol.name for symbol in binary.exported_symbols} == EXPORTS[name]
    assert instruction_sets(path) == {b"baseline", *wide_sets}
    assert_needs_only_linux(binary)


@pytest.mark.parametrize("name", ["l2norm_cuda", "l2norm_ort_cuda"])
def test_cuda(name, tmp_path):
    binary = lief.ELF.parse(library("manylinux_2_28_x86_64", f"lib{name}.so", tmp_path))
    assert binary.has_section(".nv_fatbin")
    assert_needs_only_linux(binary)


@pytest.mark.parametrize(
    ("platform", "of_the_compiler"),
    [
        ("manylinux_2_28_x86_64", {"cuda-runtime", "libstdc++"}),
        ("manylinux_2_28_aarch64", OF_ZIG),
        ("macosx_11_0_arm64", OF_ZIG),
        ("win_amd64", {*OF_ZIG, "mingw-w64"}),
    ],
)
def test_it_carries_the_licence_of_all_that_it_embeds(platform, of_the_compiler, tmp_path):
    notices = builds.unpacked_wheel(platform, tmp_path) / "notices"
    names = {file.parent.name for file in notices.glob("*/*") if file.stat().st_size}
    assert names == {"libhwy", "onnxruntime-cpp", *of_the_compiler}
    listing = (notices / "NOTICES.md").read_text()
    assert [name for name in names if f"`{name}`" not in listing] == []
