"""All of a graph's parameters in one flat array, in the layout that the microkernels read."""

import threading

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.parameter_layout import ParameterLayout
from fastconv.graph import Graph, Parameter
from fastconv.runtime.memory import allocate_aligned_zeros
from fastconv.runtime.resources import require_memory


class WeightStore:
    """A copy of the parameters that follows their changes. `version` rises whenever one is copied in."""

    def __init__(self, graph: Graph) -> None:
        self.layout = ParameterLayout(graph)
        require_memory(4 * self.layout.size, "the weights")
        self.values = self.allocate_zeros()
        self.version = 0
        self._views = {parameter: self.get_view(self.values, parameter) for parameter in self.layout.matrices}
        self._copied_versions = [-1] * len(self._views)
        self._lock = threading.Lock()

    def allocate_zeros(self) -> NDArray[np.float32]:
        return allocate_aligned_zeros(self.layout.size, np.float32)

    def get_view(self, flat: NDArray[np.float32], parameter: Parameter) -> NDArray[np.float32]:
        """A parameter's part of a flat array, in the parameter's own shape, without a copy."""
        matrix = self.layout.matrices[parameter]
        return matrix.get_view(flat[matrix.offset :], parameter)

    def copy_changed_parameters(self) -> None:
        if [parameter.version for parameter in self._views] == self._copied_versions:
            return
        with self._lock:
            versions = list(self._copied_versions)
            for index, (parameter, view) in enumerate(self._views.items()):
                value = parameter.value  # the first read initialises it, which changes its version
                if parameter.version != versions[index]:
                    versions[index] = parameter.version
                    view[...] = value
                    self.version += 1
            self._copied_versions = versions

    def publish_parameters(self, parameters: list[Parameter]) -> None:
        """Make this store's copy of `parameters` their value."""
        for parameter in parameters:
            parameter.bind_value(self._views[parameter].view())
        self._copied_versions = [parameter.version for parameter in self._views]
