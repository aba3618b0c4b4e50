"""Stands in for SGLang's kernels, whose CPU build is not on PyPI.

Every name imports, and fails if it is called.
"""

import importlib.machinery
import sys
import types


class Missing(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} has no stand-in")


class Submodules:
    def find_spec(self, name, path, target=None):
        if name.startswith("sgl_kernel."):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        return Missing(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Submodules())
sys.modules[__name__].__class__ = Missing
