"""Sequence parallelism: attention over a sequence whose tokens are sharded among the ranks of a DeviceMesh.

Each rank passes its shard, [B, S, heads, channels], and gets the result for its own queries. Shards follow each other
in the row-major order of the mesh, and may have any lengths. The three schemes take the same keywords:

    scale, causal, precision, qkv_scales, return_lse: as in `foveal.attention` on the whole sequence.
    sparsity: the same, but only for `ulysses`, where a rank has all the tokens of its heads.
    key_mask: [B, this rank's keys]. True keeps a key; a float is added to its scores.
    q_splits, kv_splits: every rank's count of tokens. `kv_splits` defaults to `q_splits`. Without them the ranks
        all-gather their counts, which makes the host wait for the GPU.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from foveal._api._attention import Causal, Precision
from foveal._api._options import Sol
from foveal._runtime._arguments import Scale
from foveal.distributed import _call
from foveal.distributed._axis import GroupAxis, Solo

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["attention2d", "ring", "ulysses"]


class _Options(TypedDict, total=False):
    scale: float | None
    causal: Causal
    key_mask: Tensor | None
    precision: Precision | None
    sparsity: Sol | None
    qkv_scales: tuple[Scale | None, Scale | None, Scale | None] | None
    q_splits: Sequence[int] | None
    kv_splits: Sequence[int] | None
    return_lse: bool


def ulysses(q: Tensor, k: Tensor, v: Tensor, *, mesh: DeviceMesh, **options: "Unpack[_Options]") -> Any:
    """Each rank attends to the whole sequence with an equal share of the heads. The mesh has one axis."""
    return _run((), q, k, v, mesh, options)


def ring(q: Tensor, k: Tensor, v: Tensor, *, mesh: DeviceMesh, **options: "Unpack[_Options]") -> Any:
    """Keys and values move from rank to rank, overlapped with attention. The mesh is (ring[, ulysses])."""
    return _run(("ring",), q, k, v, mesh, options)


def attention2d(q: Tensor, k: Tensor, v: Tensor, *, mesh: DeviceMesh, **options: "Unpack[_Options]") -> Any:
    """A rank gathers its row's queries and its column's keys. The mesh is (rows, columns[, ulysses])."""
    return _run(("rows", "columns"), q, k, v, mesh, options)


# Dynamo cannot trace a transfer that overlaps other work.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(own_axes: tuple[str, ...], q: Tensor, k: Tensor, v: Tensor, mesh: DeviceMesh, options: _Options) -> Any:
    for name in options:
        if name not in _Options.__annotations__:
            raise TypeError(f"{name} is not an option; the keywords are mesh, {', '.join(_Options.__annotations__)}")
    _check_mesh(mesh, own_axes)
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a torch tensor")
        if x.device.type != mesh.device_type:
            raise ValueError(f"{name} is on {x.device}, but the mesh is of {mesh.device_type} devices; move it there")
    axes = [GroupAxis(group) if group.size() > 1 else Solo() for group in mesh.get_all_groups()]
    return _call.run(axes if mesh.ndim > len(own_axes) else [*axes, Solo()], q, k, v, **options)


def _check_mesh(mesh: DeviceMesh, own_axes: tuple[str, ...]) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass a DeviceMesh, such as DeviceMesh.from_group gives")
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in {mesh}; only those of the mesh make the call")
    names = mesh.mesh_dim_names or ()
    if mesh.ndim - len(own_axes) not in (0, 1) or "ulysses" in names[: len(own_axes)]:
        shapes = " or ".join(f"({', '.join(axes)})" for axes in (own_axes, (*own_axes, "ulysses")) if axes)
        raise ValueError(f"mesh has the axes {names or tuple(mesh.shape)}; this scheme takes {shapes}")
    # A process group orders its ranks by number, whatever their order in the mesh.
    ranks = mesh.mesh
    if any((ranks.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
        raise ValueError(f"mesh is {ranks.tolist()}; its ranks must rise along every axis")
