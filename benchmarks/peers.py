"""Other monitors, set up to log the same four statistics. They are optional:

pip install nvdlfw-inspect torch-module-monitor
"""

import contextlib
import itertools
import logging
import pathlib

from torch.utils.tensorboard import SummaryWriter

STATS = ("max", "min", "mean", "norm")
NVDLFW_CONFIG = """
everything:
  enabled: True
  layers: {layer_name_regex_pattern: ".*"}
  LogTensorStats:
    enabled: True
    tensors: [activation, activation_grad, weight, weight_grad]
    stats: [max, min, mean, l2_norm]
    freq: 1
"""


def log_each(writer):
    """Textbook hooks' ``log``: four torch calls, each with ``.item()`` and ``add_scalar``."""

    def log(kind, name, tensor):
        for stat in STATS:
            writer.add_scalar(f"{kind}.{stat}/{name}", getattr(tensor.detach(), stat)().item())

    return log


def hook_everything(model, log):
    """Pass each output and its gradient to ``log``. Returns what does that for the weights."""

    def hook(name, output):
        log("activation", name, output)
        output.register_hook(lambda gradient: log("activation_grad", name, gradient))

    def log_weights():
        for name, parameter in model.named_parameters():
            log("weight", name, parameter)
            log("weight_grad", name, parameter.grad)

    for name, module in model.named_modules():
        module.register_forward_hook(lambda m, a, out, name=name: hook(name or "root", out))
    return log_weights


@contextlib.contextmanager
def nvdlfw_inspect(model, optimizer, folder):
    import nvdlfw_inspect.api as api

    config, writer = pathlib.Path(folder, "config.yaml"), SummaryWriter(folder)
    config.write_text(NVDLFW_CONFIG)
    api.initialize(str(config), log_dir=folder, tb_writer=writer, default_logging_enabled=False)

    def log(kind, name, tensor):
        api.base.log_tensor_stats(
            name, tensor=tensor.detach(), tensor_name=kind, skip_reduction=True
        )

    log_weights = hook_everything(model, log)
    with writer:
        yield lambda: (log_weights(), api.step()), writer.flush
    api.end_debug()


@contextlib.contextmanager
def torch_module_monitor(model, optimizer, folder):
    """It has no activation gradients, and leaves the writing to its user."""
    from torch_module_monitor import ModuleMonitor

    monitor = ModuleMonitor(monitor_step_fn=lambda step: True, logger=logging.getLogger(__name__))
    monitor.set_module(model)
    for stat in STATS:
        for add in (
            monitor.add_activation_metric,
            monitor.add_parameter_metric,
            monitor.add_gradient_metric,
        ):
            add(stat, lambda tensor, stat=stat: getattr(tensor, stat)())
    steps, writer = itertools.count(2), SummaryWriter(folder)

    def weights():
        monitor.after_micro_batch()
        monitor.monitor_parameters()
        monitor.monitor_gradients()

    def write():
        monitor.end_step()
        for tag, value in monitor.get_step_metrics().items():
            writer.add_scalar(tag, value)
        writer.flush()
        monitor.begin_step(next(steps))

    monitor.begin_step(1)
    with writer:
        yield weights, write


PEERS = {
    "nvdlfw-inspect": ("nvdlfw_inspect", nvdlfw_inspect),
    "torch-module-monitor": ("torch_module_monitor", torch_module_monitor),
}
