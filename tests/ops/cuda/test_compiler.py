"""NVRTC needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import detkit
from detkit.ops.cuda import compiler, mask_targets, matching, nms, pooling
from detkit.ops.cuda.compiler import Program, binary, compile_program
from tests.helpers import needs_cuda_build
from tests.ops.cuda.host import kernel_names

pytestmark = needs_cuda_build
POOLING = [pooling.program(dtype, channels) for dtype in pooling.SCALARS for channels in (256, 3)]
PROGRAMS = [nms.PROGRAM, matching.PROGRAM, mask_targets.PROGRAM, *POOLING]
OLD_ARCHS = [50, 52, 60, 61, 70]  # Maxwell, Pascal and Volta, which CUDA 13 has dropped


@pytest.mark.parametrize("arch", [*OLD_ARCHS, 75, 80, 90, 120])
@pytest.mark.slow
def test_every_kernel_and_type_compiles_without_spills_or_warnings(arch):
    if arch not in compiler._nvrtc("GetSupportedArchs"):
        pytest.skip(f"NVRTC {compiler.nvrtc_version()} does not know sm_{arch}")
    assert {program.file for program in PROGRAMS} == {path.name for path in compiler.FOLDER.glob("*.cu")}
    for program in PROGRAMS:
        code, log = compile_program(program, arch)
        log = re.sub(r"nvrtc: warning: Architectures prior to .* are deprecated.*", "", log)
        local_memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
        assert local_memory == [("0", "0", "0")] * len(kernel_names(program)) and "warning" not in log, (program, log)
        assert code.startswith(b"\x7fELF") and f"sm_{arch}" in log


def test_grid_constant_is_kept_from_the_gpus_before_sm_70(monkeypatch):
    """For an NVRTC that does not know them, the source is told another GPU, and the qualifier is made an error."""
    program = POOLING[0]
    source = program.source

    def compile_as(arch):
        macros = {"__CUDA_ARCH__": 10 * arch, "__grid_constant__": "needs_sm_70"}
        prefix = "".join(f"#undef {name}\n#define {name} {value}\n" for name, value in macros.items())
        monkeypatch.setattr(Program, "source", prefix + source)
        compile_program(program, 75)

    compile_as(62)
    with pytest.raises(detkit.DetkitError, match="needs_sm_70"):
        compile_as(70)


@pytest.mark.parametrize("dtype", pooling.SCALARS)
def test_a_gpu_newer_than_nvrtc_gets_ptx_which_shows_that_features_move_16_bytes_at_a_time(dtype):
    ptx = compile_program(pooling.program(dtype, 256), 9990)[0].decode()
    assert set(re.findall(r"(?:ld\.global\.nc|st\.global)\.(\w+)\.[a-z](\d+)", ptx)) == {("v4", "32")}


def test_the_cache_is_shared_checked_and_follows_the_source(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("DETKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_program", lambda *given: compiled.append(given) or compile_program(*given))
    with ThreadPoolExecutor(4) as ranks:
        (code,) = set(ranks.map(binary, [nms.PROGRAM] * 4, [80] * 4))
    (path,) = (tmp_path / "kernels").iterdir()
    compiled.clear()
    assert binary(nms.PROGRAM, 80) == code and not compiled
    path.write_bytes(path.read_bytes()[:-100])
    assert binary(nms.PROGRAM, 80) == code and len(compiled) == 1
    monkeypatch.setattr(Program, "source", nms.PROGRAM.source.replace("> threshold", ">= threshold"))
    assert binary(nms.PROGRAM, 80) != code


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DETKIT_CACHE", str(tmp_path / "file"))
    assert binary(nms.PROGRAM, 80).startswith(b"\x7fELF")


def test_a_gpu_too_old_for_nvrtc_is_named():
    with pytest.raises(detkit.DetkitError, match="does not compile for sm_30"):
        compile_program(nms.PROGRAM, 30)
