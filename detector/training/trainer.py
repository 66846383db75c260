"""The optimization step and its state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from feedframe.detector import ranks
from feedframe.detector.models.loader import Model
from feedframe.detector.network.graph import Weights
from feedframe.detector.network.torch_module import NetworkModule
from feedframe.detector.training.loss import yolo_loss
from feedframe.ops.errors import InputError

_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.1
_MAX_GRADIENT_NORM = 10.0
_MAX_AVERAGE_DECAY = 0.9998


class Trainer:
    """AdamW with warm-up and cosine decay, and a moving average of the weights for evaluation."""

    @ranks.translate_distributed_errors()
    def __init__(self, model: Model, device: torch.device, learning_rate: float, step_count: int) -> None:
        self.module = NetworkModule(model.network, model.weights)
        self.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dtype = select_training_dtype(device)
        self._device = device
        self._averaged_model = AveragedModel(self.module, multi_avg_fn=_update_average, use_buffers=True)
        self._training_module = DistributedDataParallel(self.module) if ranks.get_group_size() > 1 else self.module
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in self.module.parameters() if parameter.ndim > 1]},
            {"params": [parameter for parameter in self.module.parameters() if parameter.ndim == 1], "weight_decay": 0},
        ]
        is_fused = device.type in ("cpu", "cuda")
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=is_fused)
        self._scheduler = OneCycleLR(
            self._optimizer,
            learning_rate,
            step_count,
            pct_start=_WARMUP_FRACTION,
            cycle_momentum=False,
            final_div_factor=2,
        )
        self._scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)

    @ranks.translate_distributed_errors()
    def step(self, batch: Mapping[str, Any]) -> list[float]:
        """Run one optimization step on a uint8 NHWC `batch`, and return the loss components."""
        images = batch["image"].permute(0, 3, 1, 2) / 255
        with torch.autocast(self._device.type, self.dtype, enabled=self.dtype != torch.float32):
            heads = self._training_module(images)
        loss = yolo_loss(self.module.network, heads, batch["boxes"], batch["labels"])
        self._optimizer.zero_grad()
        torch.autograd.backward(self._scaler.scale(loss.total))
        self._scaler.unscale_(self._optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(self.module.parameters(), _MAX_GRADIENT_NORM)
        # In float16 gradients occasionally overflow, and the scaler skips that step.
        if not loss.total.isfinite() or not (gradient_norm.isfinite() or self._scaler.is_enabled()):
            raise InputError(
                f"the loss is not finite at step {self._scheduler.last_epoch + 1}. The last checkpoint and "
                "the best model so far are kept; start a new run with a lower learning rate"
            )
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._scheduler.step()
        self._averaged_model.update_parameters(self.module)
        return torch.stack(loss).tolist()

    def get_averaged_weights(self) -> Weights:
        """Return the weights of rank 0, because batch norm statistics differ by rank. Every rank must call this."""
        assert isinstance(self._averaged_model.module, NetworkModule)
        return ranks.broadcast_object(self._averaged_model.module.copy_weights())

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, component in self._get_components().items():
            if state[name]:  # A disabled scaler has an empty state.
                component.load_state_dict(state[name])

    def _get_components(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "average": self._averaged_model,
            "optimizer": self._optimizer,
            "schedule": self._scheduler,
            "scaler": self._scaler,
        }


def select_training_dtype(device: torch.device) -> torch.dtype:
    """Use bfloat16 only if `device` supports it natively: emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_native_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def _update_average(averages: Any, values: Any, step_count: Tensor | int) -> None:
    """Average over about the last tenth of `step_count`, so that short runs also benefit."""
    decay = min(int(step_count) / (int(step_count) + 10), _MAX_AVERAGE_DECAY)
    get_ema_multi_avg_fn(decay)(averages, values, step_count)  # type: ignore[no-untyped-call]
