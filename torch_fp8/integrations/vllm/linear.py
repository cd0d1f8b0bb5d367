"""What our linear kernels for vLLM share, and their places in its lists of kernels."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import PlatformEnum

from torch_fp8.integrations.serving.host import Unsupported, require_parameters
from torch_fp8.integrations.vllm import HOST, schemes

Verdict = tuple[bool, str | None]

# Our kernel for each of vLLM's lists that we have entered.
LISTED: dict[str, Any] = {}

# These widen the weight to 16 bits.
_EMULATIONS = (
    "EmulationMxfp8LinearKernel",
    "TorchW8A16Fp8LinearKernel",
    "EmulationMxfp4LinearKernel",
    "EmulationNvFp4LinearKernel",
)


def verdict(check: Callable[[], object]) -> Verdict:
    """vLLM shows the reason only if no other kernel takes the layer, so it is logged too."""
    with HOST.stepping_aside():
        try:
            check()
        except Unsupported as error:
            HOST.say_once(f"leaves linear layers to vLLM, because it does not take {error}")
            return False, f"does not take {error}"
        return True, None
    return False, "does not fit this version of vLLM"


class Kernel:
    """What vLLM asks of every kernel."""

    options: tuple[str, ...]  # The fields of a config that the kernel honours.

    def __init__(self, config: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(config, *arguments, **keywords)  # type: ignore[call-arg]
        self.weight_scaling, self.input_scaling = self.scalings(config)
        schemes.take("linear layers", self.weight_scaling, self.input_scaling)

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        """Of the weight and the input. It raises Unsupported for a layer of another kind."""
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return verdict(schemes.require_device)

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        def check() -> None:
            for field in dataclasses.fields(config):
                if field.name not in cls.options and getattr(config, field.name) != field.default:
                    raise Unsupported(f"the option {field.name}")
            cls.scalings(config)

        return verdict(check)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def is_emulation(kernel: Any) -> bool:
    if envs.VLLM_BATCH_INVARIANT and issubclass(kernel, kernels.MPLinearKernel):
        # compressed-tensors then drops such a kernel, and widens the weight in every call.
        return not kernel.supports_batch_invariance()
    return kernel.__name__ in _EMULATIONS


def require_interface(ours: Any) -> None:
    if inspect.isabstract(ours):
        raise TypeError(f"a linear kernel needs {', '.join(sorted(ours.__abstractmethods__))}")
    base = next(each for each in ours.__mro__ if each.__module__.startswith("vllm."))
    require_parameters(base.apply_weights, ("layer", "x", "bias"))


def enter_lists(listed: Mapping[str, Any]) -> None:
    """`register_linear_kernel` only appends, which would leave the emulations ahead of us."""
    for ours in listed.values():
        require_interface(ours)
    places = [(getattr(kernels, name), ours) for name, ours in listed.items()]
    for lists, ours in places:
        for platform in (PlatformEnum.ROCM, PlatformEnum.CUDA, PlatformEnum.CPU):
            theirs = [each for each in lists.get(platform, []) if each is not ours]
            emulated = (i for i, each in enumerate(theirs) if is_emulation(each))
            place = 0 if schemes.goes_first() else next(emulated, len(theirs))
            lists[platform] = [*theirs[:place], ours, *theirs[place:]]
    LISTED.update(listed)
