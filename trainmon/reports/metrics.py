"""Names of the metrics that the listener records by itself. Times are in seconds."""

LOSS = "loss"
EPOCH = "epoch"

PREFIX = "trainmon/"
LOOP_NAMES = (LOSS, "val_loss", EPOCH)
"""These get the prefix where a script counts its own steps, as under ``trainmon.wandb``."""
WATCHED_LOSS = "trainmon/loss"
WATCHED_STEP = "trainmon/step"
"""At each step of such a script: the step that trainmon's own metrics have reached."""
LEARNING_RATE = "trainmon/lr"
"""With several optimizers ``/KEY`` follows, and with several groups ``/INDEX``."""
GRADIENT_NORM = "trainmon/grad_norm"
"""As the optimizer sees it: unscaled and clipped. With several optimizers ``/KEY`` follows."""
UNCLIPPED_GRADIENT_NORM = "trainmon/grad_norm_before_clipping"
"""Unscaled, at every step of a loop that clips. With several optimizers ``/KEY`` follows."""
CLIPPED = 1.001
"""A step was clipped if that norm is this many times the other. A smaller gap is rounding."""
SKIPPED = "trainmon/skipped"
"""1 at a step whose gradients were thrown away, as a GradScaler does on an overflow."""
ATTENTION_LOGIT = "trainmon/attention_logit_max"
"""On sampled or audited steps: the largest unmasked, scaled logit of any attention layer."""
EXPERT_LOAD = "trainmon/expert_load_max"
"""Likewise: the busiest expert's tokens over the even share, in the worst layer."""
OUTPUT_LOG_SUM_EXP = "trainmon/output_log_sum_exp"
"""Likewise: the log-sum-exp of a language model's output logits, as a mean over the tokens."""
TOKENS = "trainmon/tokens"
"""This worker's training tokens so far, in all attempts, without the padding that is known."""
PADDED_TOKENS = "trainmon/tokens_with_padding"
"""Likewise with padding. It is recorded only where padding can be told from tokens."""
TOKEN_RATE = "trainmon/tokens_per_second"
"""The step's tokens without padding, over its step time."""
FLOP_RATE = "trainmon/flops_per_second"
"""The model's FLOPs in the step's forward and backward passes, over its step time."""
MFU = "trainmon/mfu"
"""Model FLOPs utilisation: that rate as a share of the device's peak."""
STEP_TIME = "trainmon/step_time"
"""From the end of one iteration to the end of the next."""
DATA_TIME = "trainmon/data_time"
"""The part of the step time spent waiting for data, validation aside."""
COMPUTE_TIME = "trainmon/compute_time"
"""The rest of the step time."""
FORWARD_TIME = "trainmon/forward_time"
BACKWARD_TIME = "trainmon/backward_time"
OPTIMIZER_TIME = "trainmon/optimizer_time"
VALIDATION_TIME = "trainmon/validation_time"
"""The part of the compute time spent in and between forward passes that were not training."""
DETAILS = (
    GRADIENT_NORM, DATA_TIME, COMPUTE_TIME, FORWARD_TIME, BACKWARD_TIME, OPTIMIZER_TIME,
    VALIDATION_TIME,
)  # fmt: skip
"""A light step has no metric whose name begins with one of these."""
LIGHT_STEPS = "light steps"
"""The topic of the notice which says that a run has such steps."""

TOTAL_STEPS, STEPS_DONE, SECONDS_LEFT = "total_steps", "steps_done", "seconds_left"
PROGRESS = {
    TOTAL_STEPS: "Steps that the whole training has",
    STEPS_DONE: "Those that are done, in all attempts",
    SECONDS_LEFT: "The time that the others will take, at the recent pace",
}
"""Further keys of ``StatsReport.system``, in a run whose length is known."""

SYSTEM = {
    "process_memory": "Resident memory of the process, in bytes",
    "system_memory": "Memory in use on the machine, in bytes",
    "system_memory_percent": "Memory in use on the machine, in percent",
    "process_cpu": "CPU use of the process, in percent of one core",
    "system_cpu": "CPU use of the machine, in percent",
    "disk_read": "Bytes read from the machine's disks, a second",
    "disk_write": "Bytes written to the machine's disks, a second",
    "disk_used_percent": "How full the working directory's disk is, in percent",
    "network_received": "Bytes received by the machine, a second",
    "network_sent": "Bytes sent by the machine, a second",
    "gc_collections": "Garbage collections, in total",
    "gc_time": "Seconds in garbage collections, in total",
    "steps": "Steps, in total",
    "steps_per_second": "Steps a second",
    "examples": "Examples, in total",
    "examples_per_second": "Examples a second",
    "listener_time": "Seconds that trainmon took in the training thread, in total",
    "listener_background_time": "CPU seconds of trainmon's own threads, in total",
    "listener_cost_percent": "All that trainmon took, in percent of the time since the start",
    "listener_recent_percent": "The same since the last reading",
    "listener_budget_percent": "What it was allowed",
}
"""The keys of ``StatsReport.system``, with their meaning."""

COST = {
    "listener_device_time": "Seconds that an accelerator spent on trainmon's samples, in total",
    "listener_detail_gap": "One step in this many has gradient norms and phase times",
}
"""Further keys of ``StatsReport.system``, in runs on CUDA and in those with light steps."""

GPU = {
    "utilization": "Share of the time in which a kernel of any process ran, in percent",
    "memory_used": "The device's memory in use by all processes and the driver, in bytes",
    "memory_total": "The device's memory, in bytes",
    "temperature": "Temperature of the chip, in degrees Celsius",
    "power": "Power drawn, in watts",
    "power_limit": "The power limit in force, in watts",
    "throttled_by_power": "1 while the power limit or the power supply holds the clocks down",
    "throttled_by_heat": "1 while heat holds the clocks down",
    "throttled_by_hardware": "1 while the hardware cuts the clocks by half or more",
    "allocated": "Bytes that this process's tensors take",
    "reserved": "Bytes that this process's allocator holds",
    "peak_allocated": "The most bytes allocated, since the start or the user's last reset",
}
"""Further keys of ``StatsReport.system``, as ``gpu/INDEX/NAME``, with their meaning."""
