"""A wgmma uses its registers until it is waited for. The compiler lets other code overwrite them meanwhile,
and results then go wrong only with some timings. This reads the machine code, so it needs no GPU."""

import importlib.metadata
import re
import subprocess

import pytest
from support.server import BINARY

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@\S+ )?([A-Z][^\s;]*) *([^;]*);")


def registers(first, count):
    return frozenset(range(int(first), int(first) + count))


def written(name, operands):
    target = re.match(r"(?:U?P\w+, )?R(\d+)", operands)
    if not target or "SETP" in name:
        return frozenset()
    return registers(target[1], 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2R$", name) else 1)


def held(name, operands):
    sums, a = re.match(r"R(\d+), (?:R(\d+))?", operands).groups()
    return registers(sums, int(name.split("x")[1]) // 2) | registers(a or 0, 4 if a else 0)


def clobbers(listing):
    """The instructions that write a register which, on some path, a wgmma still holds."""
    code = {int(address, 16): rest for address, *rest in INSTRUCTION.findall(listing)}
    # A state is an address and the registers of each pending group. The last group is not yet committed.
    waiting = [
        (address, (frozenset(),)) for address, (_, name, _) in code.items() if name.startswith("HGMMA")
    ]
    seen, found = set(), set()
    while waiting:
        state = address, groups = waiting.pop()
        if state in seen:
            continue
        seen.add(state)
        condition, name, operands = code[address]
        if name.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | held(name, operands))
            groups += (frozenset(),) if "gsb0" in operands else ()
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(written(name, operands) & group for group in groups):
            found.add(f"{address:x}: {name} {operands.strip()}")
        if any(groups) and name.startswith("BRA"):
            waiting.append((int(operands.split()[-1], 16), groups))
        if any(groups) and (condition or "," in operands or name not in ("BRA", "EXIT", "BPT.TRAP")):
            waiting.append((address + 16, groups))
    return sorted(found)


@pytest.mark.parametrize(("pending", "expected"), [(1, ["0: LDS.128 R8, [R1]"]), (0, [])])
def test_a_load_at_the_top_of_a_loop_is_found(pending, expected):
    listing = f"""/*0000*/ LDS.128 R8, [R1] ;
                  /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
                  /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
                  /*0030*/ @P0 BRA 0x0 ;
                  /*0040*/ EXIT ;"""
    assert clobbers(listing) == expected


@pytest.fixture(
    scope="module",
    params=[
        "gemm_wgmma.cu",
        "gemm_fp8_wgmma.cu",
        "attention_contiguous_wgmma.cu",
        "attention_paged_gqa_wgmma.cu",
        "attention_paged_latent_wgmma.cu",
        "attention_paged_latent_codes.cu",
    ],
)
def kernels(request):
    """The machine code of each kernel, by name."""
    compiled = BINARY.parent / f"{request.param}.o"
    if not any(BINARY.parent.glob("*.cu.o")):
        pytest.skip("no CUDA build beside the binary")
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    tool = next(file.locate() for file in files if file.name == "cuobjdump")
    listing = subprocess.check_output(
        [tool, "-sass", "-arch", "sm_90a", compiled], env={"PATH": str(tool.parent)}, text=True
    ).replace("QGMMA", "HGMMA")  # FP8's wgmma holds its registers alike
    if "sm_90a" not in listing:
        pytest.skip("not built for Hopper")
    assert "HGMMA" in listing
    return {kernel.split()[0]: kernel for kernel in listing.split("Function : ")[1:]}


def test_no_kernel_overwrites_what_a_wgmma_holds(kernels):
    found = {name: clobbers(code) for name, code in kernels.items()}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_the_compiler_sees_that_warps_stay_converged(kernels):
    """Otherwise it adds WARPSYNC to the main loop and gives up uniform registers, which costs up to 15%."""
    main_loops = {name: code[code.index("HGMMA") : code.rindex("HGMMA")] for name, code in kernels.items()}
    assert [name for name, code in main_loops.items() if "WARPSYNC" in code] == []
