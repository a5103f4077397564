"""Random tensors, mappings and chains of views, each beside the same thing done with NumPy."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ipusim import ops

PADDING = -1


@dataclass
class Twin:
    """A tensor, and for each of its elements a number that identifies the element of a variable behind it."""

    tensor: object
    ids: np.ndarray


class World:
    """Inputs of one graph whose values are their elements' ids, with the owner of each id."""

    def __init__(self, graph, random, dtype="int32"):
        self.graph, self.random, self.dtype = graph, random, dtype
        self.inputs = []
        self.owners = np.empty(0, int)
        self.feeds = {}

    def shape(self):
        return tuple(self.random.choice([1, 2, 3, 4, 5, 6, 7, 8, 12]) for _ in range(self.random.randint(0, 3)))

    def input(self, shape):
        name = f"x{len(self.feeds)}"
        tensor = self.graph.input(name, shape, self.dtype)
        self.inputs.append(tensor)
        ids = (len(self.owners) + np.arange(math.prod(shape))).reshape(shape)
        self.feeds[name] = ids.astype(self.dtype)
        self.owners = np.append(self.owners, self.map(tensor))
        return Twin(tensor, ids)

    def map(self, tensor):
        """Gives a tensor a random mapping, and returns its owners as NumPy works them out."""
        random, tiles, shape = self.random, self.graph.target.tiles, tensor.shape
        numbers = np.random.default_rng(random.getrandbits(32))
        kind = random.choice(["blocked", "scattered", "intervals", "by axis"])
        if kind == "blocked":
            grid, owners = [], np.zeros(shape, int)
            for size in shape:
                grid.append(random.randint(1, max(1, min(size, tiles // math.prod(grid)))))
            for position, size, parts in zip(np.indices(shape), shape, grid, strict=True):
                block = max(1, -(-size // parts))
                owners = owners * -(-size // block) + position // block
            self.graph.map_blocked(tensor, grid)
            return owners
        owners = numbers.integers(tiles, size=[random.choice([1, n]) for n in shape] if kind == "by axis" else shape)
        if kind == "intervals":
            owners = np.sort(owners, axis=None).reshape(shape)
        self.graph.set_tile_mapping(tensor, owners)
        return np.broadcast_to(owners, shape)

    def owners_of(self, ids):
        return np.append(self.owners, PADDING)[ids]

    def view(self, steps, *, writable=False):
        twin = self.input(self.shape())
        kinds = [self._reshape, self._reshape, self._transpose, self._transpose, self._slice, self._concatenate]
        kinds += [partial(self._take, distinct=writable)] * 2
        kinds += [] if writable else [self._broadcast, self._pad, self._repeat]
        for _ in range(steps):
            if twin.ids.size < 2000:
                twin = self.random.choice(kinds)(twin)
        return twin

    def _reshape(self, twin):
        shape, rest = [], twin.ids.size
        for _ in range(self.random.randint(0, 3) if rest else 0):
            shape.append(self.random.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= shape[-1]
        return Twin(twin.tensor.reshape([*shape, rest]), twin.ids.reshape([*shape, rest]))

    def _transpose(self, twin):
        order = self.random.sample(range(twin.ids.ndim), twin.ids.ndim)
        return Twin(twin.tensor.transpose(order), twin.ids.transpose(order))

    def _slice(self, twin):
        def cut(size):
            if size and self.random.random() < 0.1:
                return self.random.randrange(-size, size)
            ends = [self.random.choice([None, self.random.randint(0, size // 2)]), None]
            ends[1] = self.random.choice([None, self.random.randint(size // 2, size)])
            step = self.random.choice([1, 1, 1, 2, 3, -1, -2])
            return slice(*ends[:: 1 if step > 0 else -1], step)

        index = tuple(cut(size) if self.random.random() < 0.6 else slice(None) for size in twin.ids.shape)
        return Twin(twin.tensor[index], np.asarray(twin.ids[index]))

    def _take(self, twin, distinct):
        """Indexes one axis or two by arrays, which have runs of consecutive indices among scattered ones."""
        if not twin.ids.ndim or not twin.ids.size:
            return twin
        random, index = self.random, [slice(None)] * twin.ids.ndim
        axes = random.sample(range(twin.ids.ndim), random.randint(1, min(2, twin.ids.ndim)))
        sizes = [twin.ids.shape[axis] for axis in axes]
        starts = [random.randrange(math.prod(sizes)) for _ in range(random.randint(1, 6))]
        flat = [(start + n) % math.prod(sizes) for start in starts for n in range(random.choice([1, 1, 2, 5]))]
        for axis, positions in zip(
            axes, np.unravel_index([*dict.fromkeys(flat)] if distinct else flat, sizes), strict=True
        ):
            index[axis] = positions
        return Twin(twin.tensor[tuple(index)], twin.ids[tuple(index)])

    def _broadcast(self, twin):
        axis = self.random.randint(0, twin.ids.ndim)
        ids = np.expand_dims(twin.ids, axis)
        shape = [self.random.randint(1, 3) if size == 1 else size for size in ids.shape]
        return Twin(twin.tensor.unsqueeze(axis).broadcast_to(shape), np.broadcast_to(ids, shape))

    def _pad(self, twin):
        widths = [(self.random.randint(0, 2), self.random.randint(0, 1)) for _ in twin.ids.shape]
        return Twin(
            twin.tensor.pad(widths, PADDING), np.pad(twin.ids, widths, constant_values=PADDING) if widths else twin.ids
        )

    def _joined(self, twins, axis):
        return Twin(ops.concatenate([t.tensor for t in twins], axis), np.concatenate([t.ids for t in twins], axis))

    def _concatenate(self, twin):
        if not twin.ids.ndim:
            return twin
        axis, shape = self.random.randrange(twin.ids.ndim), list(twin.ids.shape)
        shape[axis] = self.random.randint(0, 4)
        return self._joined(self.random.sample([twin, self.input(shape)], 2), axis)

    def _repeat(self, twin):
        return self._joined([twin, twin], self.random.randrange(twin.ids.ndim)) if twin.ids.ndim else twin


def traffic(world, needed_ids, needing_tiles):
    """The elements that each tile receives and sends, counted one by one."""
    tiles = world.graph.target.tiles
    pairs = set(zip(needed_ids.ravel().tolist(), needing_tiles.ravel().tolist(), strict=True))
    remote = [(element, tile) for element, tile in pairs if element != PADDING and world.owners[element] != tile]
    received = np.bincount([tile for _, tile in remote], minlength=tiles)
    sent = np.bincount([world.owners[element] for element in {element for element, _ in remote}], minlength=tiles)
    return received, sent
