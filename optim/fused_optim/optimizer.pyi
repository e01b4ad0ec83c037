from torch.optim.optimizer import *  # noqa: F403
from torch.optim.optimizer import ParamsT as ParamsT
