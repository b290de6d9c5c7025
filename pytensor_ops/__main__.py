"""`python -m pytensor_ops` prints what a bug report needs."""

from typing import Any

from pytensor_ops import cuda, runtime_info
from pytensor_ops.cuda import _cublas, _cudnn, _device, _discovery, _nvrtc


def cuda_info() -> dict[str, Any]:
    """Apart from `runtime_info`, because starting the driver spoils later forks."""
    info: dict[str, Any] = {}
    try:
        for index, device in enumerate(cuda.devices()):
            capability = "{}.{}".format(*device.compute_capability)
            info[f"gpu {index}"] = device.name, capability, f"{device.memory >> 20} MiB"
        info["cuda driver"] = "{}.{}".format(*_discovery.driver_version())
        info["nvrtc"] = "{}.{}".format(*_nvrtc.version())
        _discovery.check_usable()
    except RuntimeError as error:
        return info | {"cuda": f"not usable: {error}"}
    for library in (_cublas.LIBRARY, _cudnn.LIBRARY):
        try:
            with _device.gpu():
                library.is_chosen(True)
            info[library.name] = "usable"
        except RuntimeError as error:
            info[library.name] = str(error)
    return info | {"cuda": "usable"}


if __name__ == "__main__":
    for name, value in (runtime_info() | cuda_info()).items():
        print(f"{name + ':':16}{', '.join(value) if isinstance(value, tuple) else value}")
