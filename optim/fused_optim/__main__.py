"""`python -m fused_optim` prints what was built."""

import platform

import torch

import fused_optim
from fused_optim._native import _C, ISA, PACKAGE, rebuild_command

print(f"fused_optim         {fused_optim.__version__}")
print(f"Python              {platform.python_version()}")
print(f"torch               {torch.__version__} (built against {_C.torch_version})")
print(f"instruction set     {ISA} (this CPU runs: {', '.join(_C.supported_isas())})")
print(f"CUDA architectures  {_C.cuda_architectures or 'none: built without CUDA'}")
print(f"C headers           {PACKAGE / 'include'}")
print(f"to rebuild          {rebuild_command()}")
