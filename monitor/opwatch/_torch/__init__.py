"""Every private PyTorch API that opwatch uses, so that a new release breaks one package."""

# ruff: noqa: F403
from opwatch._torch.autograd import *
from opwatch._torch.compiler import *
from opwatch._torch.dispatch import *
from opwatch._torch.fsdp import *
from opwatch._torch.groups import *
from opwatch._torch.kernels import *
from opwatch._torch.loaders import *
from opwatch._torch.modules import *
from opwatch._torch.optimizers import *
from opwatch._torch.tensors import *
