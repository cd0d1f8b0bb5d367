"""TORCH_FP8_BACKEND, as it was at import."""

import os

# For each back end, when a call goes to the vendor's library.
_VENDOR_USES = {"auto": "if_faster", "native": "never", "vendor": "always", "reference": "never"}

NAME = os.getenv("TORCH_FP8_BACKEND", "").strip().lower() or "auto"
if NAME not in _VENDOR_USES:
    raise ValueError(
        f"TORCH_FP8_BACKEND is {NAME!r}, but it must be one of {', '.join(_VENDOR_USES)}."
    )


def vendor_use() -> str:
    return _VENDOR_USES[NAME]


def require_kernels() -> None:
    if NAME == "reference":
        raise ValueError("TORCH_FP8_BACKEND is reference, so no kernel would run. Unset it.")
