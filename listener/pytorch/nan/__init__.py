"""Finds where a NaN or an infinity was born."""

from trainmon.listener.core.iteration import Iteration
from trainmon.listener.pytorch.hooks.events import Events
from trainmon.listener.pytorch.nan.taping import LossRecorder
from trainmon.listener.pytorch.nan.watch import NanWatch
from trainmon.listener.pytorch.probe import Context


def make_probes(
    context: Context, events: Events, iteration: Iteration
) -> tuple[NanWatch, LossRecorder]:
    tapes = LossRecorder(context, events, every_step=context.hunts_nans)
    # The recorder comes last, because it lets go of a step's tensors when the step ends.
    return NanWatch(context, tapes, iteration), tapes
