"""Under mixed precision, the training is unchanged and its record is right.

With a ``GradScaler``, gradients must be recorded unscaled. An overflow is planted, and must be
recorded as a skipped step and not as a NaN.
"""

from functools import partial

import torch

from trainmon.selftest.lab import Lab
from trainmon.selftest.models import Gpt
from trainmon.selftest.outcomes import NotApplicable
from trainmon.selftest.training import Training, require_unchanged


def bfloat16(lab: Lab) -> None:
    if not lab.backend.has_bfloat16():
        raise NotApplicable("The device has no bfloat16.")
    require_unchanged(lab, partial(Training, lab.device, autocast=torch.bfloat16))
    require_unchanged(lab, partial(Training, lab.device, Gpt, autocast=torch.bfloat16))


def float16(lab: Lab) -> None:
    require_unchanged(lab, partial(Training, lab.device, autocast=torch.float16, scaled=True))


def float16_fused(lab: Lab) -> None:
    """A fused optimizer gets gradients that are still scaled, and skips a step on the device."""
    make = partial(Training, lab.device, autocast=torch.float16, scaled=True, fused=True)
    require_unchanged(lab, make)
