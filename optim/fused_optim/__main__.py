"""`python -m fused_optim` prints what was built, and whether it serves this machine's GPUs."""

import platform

import torch

import fused_optim
from fused_optim._native import _C, ISA, LIBRARY, PACKAGE, reinstall_command

print(f"fused_optim         {fused_optim.__version__}")
print(f"Python              {platform.python_version()}")
print(f"torch               {torch.__version__}")
print(f"instruction set     {ISA} (this CPU runs: {', '.join(_C.supported_isas())})")
if _C.cuda_architectures:
    print(f"CUDA architectures  {_C.cuda_architectures} (built with CUDA {_C.cuda_toolkit})")
else:
    print(f"CUDA architectures  none: built without CUDA, as {_C.cuda_toolkit}")
for index in range(torch.cuda.device_count()):
    obstacle = _C.why_no_kernels(torch.device("cuda", index))
    verdict = f"no kernels: {obstacle}" if obstacle else "has kernels"
    print(f"{f'cuda:{index}':20}{torch.cuda.get_device_name(index)}: {verdict}")
print(f"glue                {_C.__file__}")
print(f"C library           {PACKAGE / LIBRARY}")
print(f"C headers           {PACKAGE / 'include'}")
print(f"to reinstall        {reinstall_command()}")
