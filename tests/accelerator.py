"""A pretend accelerator: real values on the CPU, which report another device and obey its rules.

The rules are CUDA's. Tensors of two devices do not mix, but for 0-dim CPU tensors, CPU indices and
copies. NumPy cannot read the device's memory. A generator serves its own device only. As "mps", it
also has no float64. The mark is on a tensor's storage, so views and parameters inherit it.
"""

import numpy as np
import torch
import torch.utils._device as defaults
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
_COPIES = "copy_", "expand_as", "view_as", "reshape_as", "is_same_size"
_FROM_DATA = "tensor", "as_tensor", "asarray", "new_tensor"


def _is_marked(tensor):
    return tensor.layout == torch.strided and hasattr(_storage(tensor), "is_pretend")


def _storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _tensors(tree, kind=Tensor):
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in _tensors(branch, kind)]
    return [tree] if isinstance(tree, kind) else []


class Accelerator(TorchFunctionMode):
    def __init__(self, kind, monkeypatch):
        super().__init__()
        self.device = torch.device(kind, 0)
        real = torch.Generator

        class Generator(real):
            def __new__(cls, device="cpu"):
                return real.__new__(cls)

            def __init__(self, device="cpu"):
                self._device = torch.device(device)

            device = property(lambda self: self._device)

        monkeypatch.setattr(torch, "Generator", Generator)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__":
            return self._attribute(function, *arguments)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *arguments, **keywords)
        given = _tensors((*arguments, *keywords.values()))
        there = any(map(_is_marked, given))
        if there and name in ("numpy", "__array__") and not keywords.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        if there and name == "numpy":
            return np.array(function(*arguments, **keywords))
        if name in ("grad", "backward"):
            result = function(*arguments, **keywords)
            for x, gradient in zip(_tensors(arguments[1:]), result or (), strict=False):
                self._mark(gradient if _is_marked(x) else None)
            return result
        if name.startswith("new_") or name.endswith("_like"):
            there = _is_marked(arguments[0])
        elif name not in _COPIES + _FROM_DATA + ("__set__",):
            self._require_one_device(name, arguments, given)
        if name in _COPIES:
            return function(*arguments, **keywords)
        if function in defaults._device_constructors() or "device" in keywords:
            device = keywords.get("device")
            if device is None and function in defaults._device_constructors():
                device = defaults.CURRENT_DEVICE
            there = there if device is None else torch.device(device).type != "cpu"
            keywords["device"] = CPU
        generator = keywords.get("generator")
        if generator is not None and (generator.device.type != "cpu") != there:
            raise RuntimeError(
                f"Expected another device type for generator than {generator.device}"
            )
        result = function(*arguments, **keywords)
        if name in _FROM_DATA and not (given and _is_marked(given[0]) == there):
            result = result.clone() if result.grad_fn or not result.requires_grad else result
        if there and not (name in ("__getitem__", "__setitem__") and not _is_marked(arguments[0])):
            self._mark(result)
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if not _is_marked(tensor):
            return value
        if name == "grad":
            self._mark(value)
        pretence = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return pretence.get(name, value)

    def _move(self, name, tensor, *arguments, **keywords):
        there = {"cpu": False, "cuda": True}.get(name, _is_marked(tensor))
        dtype = tensor.dtype
        for value in (*arguments, keywords.get("device"), keywords.get("dtype")):
            if isinstance(value, Tensor):
                there, dtype = _is_marked(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                there = torch.device(value).type != "cpu"
        result = tensor.to(dtype, copy=keywords.get("copy", False) or there != _is_marked(tensor))
        self._mark(result if there else None)
        return result

    def _require_one_device(self, name, arguments, given):
        if not any(map(_is_marked, given)):
            return
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in ("__getitem__", "__setitem__"):
            index = _tensors(arguments[1])
            if not _is_marked(arguments[0]) and any(_is_marked(i) and i.ndim for i in index):
                raise RuntimeError("indices should be either on cpu or on the same device")
            if name == "__getitem__" or not (index or _tensors(arguments[1], np.ndarray)):
                return  # Assigning to a slice is a copy.
            given = [arguments[0], *_tensors(arguments[2])]
        joins = name in ("stack", "cat")
        stray = any(not _is_marked(x) and (x.ndim or joins) for x in given)
        if stray or (writes and not _is_marked(given[0])):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self.device} and cpu! ({name})"
            )

    def _mark(self, result):
        for tensor in _tensors(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
            if tensor.layout == torch.strided:
                _storage(tensor).is_pretend = True
