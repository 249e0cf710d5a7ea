"""The base model's matrices, in the layout of source/projection.h."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_node_agent.engine.cpu.abi import address
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.huge_pages import HugePages

_SLAB_BYTES = 2**30


class Packer:
    """Lays matrices end to end in huge pages, from which they stream faster."""

    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        self._team, self._dtype = team, dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        (outputs, inputs), panel = weight.shape, self._team.library.panel_outputs()
        pair = 2 if weight.dtype == torch.bfloat16 else 1
        whole = pad(weight, (0, 0, 0, spare)) if (spare := -outputs % panel) else weight
        if len(self._free) < whole.nbytes:
            self._free = HugePages(max(_SLAB_BYTES, whole.nbytes)).bytes
        memory, self._free = self._free[: whole.nbytes], self._free[whole.nbytes :]
        # A pair moves as one number, which is several times faster.
        unit = torch.int32 if pair * weight.itemsize == 4 else torch.int16
        units = whole.view(unit).view(-1, panel, inputs // pair).mT
        memory.view(unit).view(units.shape).copy_(units)
        panels = memory.view(weight.dtype).view(*units.shape, pair)
        return PackedLinear(self._team, panels, outputs, bias, self._dtype)


class PackedLinear:
    def __init__(
        self, team: Team, panels: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.panels, self.bias = panels, bias
        self._by_output = panels.transpose(1, 2)
        self._team, self._outputs, self._dtype = team, outputs, dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        team, wide = self._team, inputs.float().contiguous()
        (rows, depth), padded = wide.shape, len(self.panels) * self.panels.shape[2]
        product = wide.new_empty((rows, padded))
        team.library.run_projection(
            team.handle, address(product), address(wide), rows, address(self.panels), padded, depth
        )
        product = product[:, : self._outputs]
        return (product if self.bias is None else product + self.bias).to(self._dtype)

    def with_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        assert weight.dtype == self._dtype
        team, wide, weight = self._team, inputs.float().contiguous(), weight.contiguous()
        product = wide.new_empty((len(wide), len(weight)))
        team.library.run_unpacked(
            team.handle, address(product), address(wide), len(wide), address(weight), *weight.shape
        )
        return product.to(self._dtype)

    def __getitem__(self, rows: Tensor) -> Tensor:
        panel = self.panels.shape[2]
        return self._by_output[rows // panel, rows % panel].flatten(1)

    def dense_weight(self) -> Tensor:
        return self._by_output.flatten(2).flatten(0, 1)[: self._outputs].to(self._dtype)

    def as_table(self, weight: Tensor) -> "PackedLinear":
        return self
