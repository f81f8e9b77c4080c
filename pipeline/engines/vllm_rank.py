"""Methods that vLLM mixes into each of its workers, and that are called on all by name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollq.pipeline.models.weights.tensor_files import TensorFiles
from rollq.pipeline.system.vllm_setup import has_vllm


class Rank:
    """An extension of vLLM's worker. Its attributes have a prefix, as they sit among vLLM's."""

    _rollq_temperature: float | None = None
    _rollq_tempered = False

    def load_version(self: Any, folder: str, tied: Mapping[str, str]) -> None:
        """Replaces the model's weights with those in a version's folder."""
        files = TensorFiles(Path(folder))
        self.reload_weights(weights_iterator=_weights(files, tied, self.model_config.dtype))
        if not torch.cuda.is_available():
            _pack_experts(self.get_model())

    def set_temperature(self: Any, temperature: float) -> None:
        """Has the logits divided by the temperature as they leave the model.

        vLLM gives log-probs from before its own temperature or from after top-k and top-p.
        Ours are from between the two.
        """
        from vllm.lora.layers import LogitsProcessorWithLoRA
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        def temper(module: object, inputs: object, logits: Tensor | None) -> Tensor | None:
            if logits is None or self._rollq_temperature == 1:
                return logits
            self._rollq_tempered = True
            return logits.float().div(self._rollq_temperature)

        if self._rollq_temperature is None:
            for module in self.get_model().modules():
                if isinstance(module, LogitsProcessor | LogitsProcessorWithLoRA):
                    module.register_forward_hook(temper)
        self._rollq_temperature = temperature
        self._rollq_tempered = False

    def has_tempered(self) -> bool:
        """Whether any logits have been divided since the temperature was set."""
        return self._rollq_tempered


def _weights(
    files: TensorFiles, tied: Mapping[str, str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor in the files, under each of its names.

    vLLM silently keeps the old value of a weight that it is not given.
    """
    # Sorted, as vLLM keeps a layer's tensors aside until it has them all.
    for name in sorted(files.names):
        tensor = files.read_as(name, dtype)
        tied_names = [target for target, source in tied.items() if source == name]
        for alias in (name, *tied_names):
            yield alias, tensor


def _pack_experts(model: Any) -> None:
    """Puts experts into the layout of the CPU's kernel, which vLLM does only at its first load."""
    for layer in model.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel and "w13_weight" in dict(layer.named_parameters(recurse=False)):
            kernel.fused_experts.process_weights_after_loading(layer)


def _register_loader() -> None:
    """Adds the load format `rollq`, which starts vLLM on the dequantised weights in a folder."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class Loader(BaseModelLoader):  # type: ignore[misc]
        def download_model(self, model_config: Any) -> None:
            """Does nothing, as the folder is on this machine."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            options = self.load_config.model_loader_extra_config
            files = TensorFiles(Path(options["folder"]), options["in_four_bits"])
            model.load_weights(_weights(files, options["tied"], model_config.dtype))

    register_model_loader("rollq")(Loader)


def _keep_experts_on_cpu_kernels() -> None:
    """Tells vLLM that no adapter is on the experts, which `possible_engine` has made sure of.

    With LoRA on any layer it would run them on Triton's kernels, which a CPU does not have.
    """
    from vllm.model_executor.layers.fused_moe import layer

    make_config = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **fields: make_config(**fields | {"is_lora_enabled": False})


# Each of vLLM's workers imports this module just before it builds the model.
if has_vllm():
    _register_loader()
    if not torch.cuda.is_available():
        _keep_experts_on_cpu_kernels()
