"""How work is laid out on devices.

Independent jobs come first, since they need no communication: the devices form a team for each.
Within a team, the images of a step are split. Outside `over`, everything runs on one device.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

PyTree = Any

_TEAMS, _IMAGES = "gtdp_teams", "gtdp_images"
_devices: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("devices", default=())


@contextlib.contextmanager
def over(devices: Sequence[Any]) -> Iterator[None]:
    """Spreads training, crafting and prediction in this block over these devices.

    If they are on several hosts, each host must make the same calls with the same values.
    """
    token = _devices.set(tuple(devices))
    try:
        yield
    finally:
        _devices.reset(token)


def device_count() -> int:
    return max(1, len(_devices.get()))


def layout(jobs: int = 1) -> "Layout":
    """The fewest equal teams that give each job its own, or failing that, a team per device."""
    count = device_count()
    if count == 1:
        return Layout()
    teams = next(n for n in range(min(jobs, count), count + 1) if count % n == 0)
    return Layout(Mesh(np.reshape(_devices.get(), (teams, -1)), (_TEAMS, _IMAGES)))


@dataclass(frozen=True)
class Layout:
    """A mesh of teams by their devices. Without one, every method here leaves its input alone.

    A *dealt* tree holds a value for each team, stacked along a leading axis if there are several.
    """

    mesh: Mesh | None = None

    @property
    def teams(self) -> int:
        return self.mesh.shape[_TEAMS] if self.mesh else 1

    @property
    def width(self) -> int:
        """Devices in a team."""
        return self.mesh.shape[_IMAGES] if self.mesh else 1

    def sharding(self, *, split: bool = False) -> NamedSharding | None:
        """Of a dealt array. With `split`, each team's devices share out its first axis."""
        axes = [_TEAMS] * (self.teams > 1) + [_IMAGES] * split
        return NamedSharding(self.mesh, PartitionSpec(*axes)) if self.mesh else None

    def replicate(self, tree: PyTree) -> PyTree:
        everywhere = NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None
        return jax.tree.map(functools.partial(_put, everywhere), tree)

    def deal(self, trees: Sequence[PyTree], *, split: bool = False) -> list[PyTree]:
        """A dealt tree for each `teams` of these. Teams left over get a copy, to be discarded.

        With `split`, each team shares out the batches of images among them, which must be `padded`.
        """
        padded = [*trees, *[trees[-1]] * (-len(trees) % self.teams)]

        def put(*leaves: Any) -> jax.Array:
            stack = jnp.stack if _is_key(leaves[0]) else np.stack
            sharding = self.sharding(split=split and np.ndim(leaves[0]) == 4)
            return _put(sharding, stack(leaves) if leaves[1:] else leaves[0])

        starts = range(0, len(padded), self.teams)
        return [jax.tree.map(put, *padded[start : start + self.teams]) for start in starts]

    def collect(self, dealt: Sequence[PyTree]) -> list[PyTree]:
        """Undoes `deal`, on every host, with its copies still at the end."""
        if self.mesh is None:
            return list(dealt)
        trees = jax.tree.map(_fetch, list(dealt))
        if self.teams == 1:
            return trees
        return [_take(tree, team) for tree in trees for team in range(self.teams)]

    def by_team(self, fn: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
        """From one team's `fn(own, shared)` to all teams' `fn(dealt, replicated) -> dealt`."""
        mesh, each = self.mesh, PartitionSpec(_TEAMS)
        if mesh is None:
            return fn

        def alone(own: PyTree, shared: PyTree) -> PyTree:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return fn(own, shared)

        def unstacked(own: PyTree, shared: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x[None], fn(_take(own, 0), shared))

        return alone if self.teams == 1 else jax.shard_map(
            unstacked,
            mesh=mesh,
            in_specs=(each, PartitionSpec()),
            out_specs=each,
            axis_names={_TEAMS} if self.width > 1 else {_TEAMS, _IMAGES},
            check_vma=False,
        )  # fmt: skip

    def keep_split(self, dealt: PyTree) -> PyTree:
        """Under `jit`, lays a result out as `deal` does with `split`."""

        def constrain(x: jax.Array) -> jax.Array:
            images = x.ndim == 4 + (self.teams > 1)
            return jax.lax.with_sharding_constraint(x, self.sharding(split=images))

        return jax.tree.map(constrain, dealt) if self.mesh else dealt

    def padded(self, count: int) -> int:
        """`count`, rounded up so that a team can split it evenly."""
        return count + -count % self.width


class Dealt(Sequence[PyTree]):
    """The states of several jobs, left on their devices until they are asked for."""

    def __init__(
        self,
        layout: Layout,
        dealt: Sequence[PyTree],
        count: int,
        tidy: Callable[[PyTree], PyTree] = lambda state: state,
    ):
        self._layout, self._dealt, self._count, self._tidy = layout, dealt, count, tidy

    def pick(self, part: Callable[[PyTree], PyTree]) -> list[PyTree]:
        """A field of each state, without moving the rest."""
        return self._layout.collect(list(map(part, self._dealt)))[: self._count]

    @functools.cached_property
    def _states(self) -> list[PyTree]:
        return list(map(self._tidy, self.pick(lambda state: state)))

    def __getitem__(self, index: Any) -> PyTree:
        return self._states[index]

    def __len__(self) -> int:
        return self._count


# To JAX it is a list of the states.
jax.tree_util.register_pytree_node(
    Dealt,
    lambda dealt: (list(dealt), None),
    lambda _, states: list(states),  # type: ignore[arg-type,return-value]
)


def split(batch: jax.Array) -> jax.Array:
    """Within `Layout.by_team`, shares a batch out over the team.

    XLA then partitions whatever follows without changing its meaning. So BatchNorm and random
    draws cover the whole batch, and an uneven one is padded and masked.
    """
    if _width() == 1:
        return batch
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(_IMAGES))


def split_mean(
    mean: Callable[..., PyTree], shared: PyTree, images: jax.Array, labels: Any
) -> PyTree:
    """`mean(shared, images, labels)`, with each device of the team taking its own share first.

    The results are exchanged once, however `mean` divides its work, and their derivative by the
    images needs no exchange. `mean` must take a mask `where`, which leaves the padding out.
    """
    count, width = len(images), _width()
    if width == 1:
        return mean(shared, images, labels)

    def own(shared: PyTree, images: jax.Array, labels: jax.Array, real: jax.Array) -> PyTree:
        share = mean(shared, images, labels, where=real)
        return jax.tree.map(lambda x: x[None] * (real.sum() / count), share)

    each = PartitionSpec(_IMAGES)
    batch = images, jnp.broadcast_to(jnp.asarray(labels), count), jnp.ones(count, bool)
    shares = jax.shard_map(
        own,
        in_specs=(PartitionSpec(), each, each, each),
        out_specs=each,
        axis_names={_IMAGES},
        check_vma=False,
    )(shared, *(resize(x, count + -count % width) for x in batch))
    return jax.tree.map(lambda x: x.sum(0), shares)


def resize(batch: Any, count: int) -> Any:
    """The first `count` along the first axis, filled up with zeros."""
    if count <= len(batch):
        return batch if count == len(batch) else batch[:count]
    return jnp.pad(batch, [(0, count - len(batch))] + [(0, 0)] * (batch.ndim - 1))


def _width() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[_IMAGES] if _IMAGES in mesh.auto_axes else 1


def _take(tree: PyTree, number: int) -> PyTree:
    return jax.tree.map(lambda x: x[number, ...], tree)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _put(sharding: NamedSharding | None, x: Any) -> jax.Array:
    """Unlike `jax.device_put`, this does not send the value to other hosts to compare it."""
    if sharding is None:
        return jnp.asarray(x)
    if _is_key(x):
        data = _put(sharding, jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    x = np.asarray(x)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def _fetch(x: jax.Array) -> np.ndarray:
    here = x.is_fully_addressable or x.is_fully_replicated
    return np.array(x if here else multihost_utils.process_allgather(x, tiled=True))
