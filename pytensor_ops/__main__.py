"""`python -m pytensor_ops` prints what a bug report needs."""

from pytensor_ops import runtime_info

if __name__ == "__main__":
    for name, value in runtime_info().items():
        print(f"{name + ':':16}{', '.join(value) if isinstance(value, tuple) else value}")
