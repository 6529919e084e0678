"""Scripts that answer as the vendors' compilers do when asked for their version and targets."""


def install(folder, cuda=None, rocm=None, rocblas=("gfx906", "gfx1100"), oneapi=False, vulkan=False):
    """Returns an environment that finds these toolkits before any real one."""

    def script(name, body):
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)

    old = "sm_60 " if cuda and cuda < "13" else ""
    script(
        "bin/nvcc",
        f"echo Cuda compilation tools, release {cuda}, {old}sm_75 sm_86 sm_120" if cuda else "exit 1",
    )
    answers = f"case $1 in --version) echo {rocm}.43482-0f2d;; --rocmpath) echo {folder};;"
    answers += f" *) echo {folder}/llvm;; esac"
    script("bin/hipconfig", answers if rocm else "exit 1")
    for target in rocblas:
        script(f"lib/rocblas/library/TensileLibrary_lazy_{target}.dat", "")
    if oneapi:
        script("setvars.sh", f"export PATH={folder}/compiler:$PATH LD_LIBRARY_PATH={folder}/lib")
        script("compiler/icpx", "echo 'Intel(R) oneAPI DPC++/C++ Compiler 2025.2.0'")
        script("compiler/ocloc", "")
    if vulkan:
        script("bin/glslc", "")
    for tool in ("bash", "env"):
        (folder / "bin" / tool).symlink_to(f"/usr/bin/{tool}")
    return {"PATH": f"{folder}/bin", "ONEAPI_ROOT": str(folder)}
