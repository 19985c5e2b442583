"""Layer, RMS and batch normalization, and their gradients."""

from refnn.backends.cupy.codegen import Planner, Value, cast, computed, contiguous, stored
from refnn.backends.cupy.kernels.grids import Tiling, by_rows, by_tiles
from refnn.backends.cupy.kernels.reductions import reduce_middle
from refnn.backends.cupy.plan import Grid, Plan
from refnn.backends.cupy.tensors import Tensor, wide

Results = tuple[Value, ...]


def _rows(x: Tensor) -> Grid:
    return by_rows(x.shape[0], x.shape[1], x.dtype)


def _tiles(x: Tensor) -> tuple[Grid, Tiling]:
    return by_tiles(1, x.shape[0], x.shape[1], x.dtype, whole=False)


def layer_norm(plan: Plan, *args: Tensor, eps: float) -> Results:
    x, scale, offset = (contiguous(plan, each) for each in args)
    y = plan.empty(x.shape, x.dtype)
    mean, variance = (plan.empty(x.shape[:1], wide(x.dtype)) for _ in range(2))
    plan.launch("layer_norm", _rows(x), x, scale, offset, y, mean, variance, *x.shape, eps)
    return y, mean, variance


def layer_norm_grad(
    plan: Plan, g: Tensor, x: Tensor, scale: Tensor, offset: Tensor, *results: Tensor, eps: float
) -> Results:
    g, x, scale, mean, variance = (contiguous(plan, each) for each in (g, x, scale, *results[1:]))
    dx, grid = plan.empty(x.shape, x.dtype), _rows(x)
    plan.launch("layer_norm_grad", grid, g, x, scale, mean, variance, dx, *x.shape, eps)
    d_offset, d_scale = _affine_grads(plan, g, x, mean, variance, eps, by_row=True)
    return dx, stored(plan, cast(d_scale, scale.dtype)), stored(plan, cast(d_offset, offset.dtype))


def rms_norm(plan: Plan, *args: Tensor, eps: float) -> Results:
    x, scale = (contiguous(plan, each) for each in args)
    y, squares = plan.empty(x.shape, x.dtype), plan.empty(x.shape[:1], wide(x.dtype))
    plan.launch("rms_norm", _rows(x), x, scale, y, squares, *x.shape, eps)
    return y, squares


def rms_norm_grad(
    plan: Plan, g: Tensor, x: Tensor, scale: Tensor, *results: Tensor, eps: float
) -> Results:
    g, x, scale, squares = (contiguous(plan, each) for each in (g, x, scale, results[1]))
    dx, grid = plan.empty(x.shape, x.dtype), _rows(x)
    plan.launch("rms_norm_grad", grid, g, x, scale, squares, dx, *x.shape, eps)
    grid, tiling = _tiles(x)
    sums = plan.empty((1, tiling.tiles_down, tiling.columns), squares.dtype)
    plan.launch("rms_scale_grad", grid, tiling, g, x, squares, sums, eps)
    total = reduce_middle("Sum", plan, sums, squares.dtype, last=True).pick(0).pick(0)
    return dx, stored(plan, cast(total, scale.dtype))


def shrink_rows(plan: Plan, x: Tensor) -> Results:
    y, factors = plan.empty(x.shape, x.dtype), plan.empty(x.shape[:1], wide(x.dtype))
    plan.launch("shrink_rows", _rows(x), contiguous(plan, x), y, factors, *x.shape)
    return y, factors


def shrink_rows_grad(plan: Plan, g: Tensor, x: Tensor, y: Tensor, factors: Tensor) -> Tensor:
    g, factors, dx = contiguous(plan, g), contiguous(plan, factors), plan.empty(g.shape, g.dtype)
    plan.launch("shrink_rows_grad", _rows(g), g, factors, dx, *g.shape)
    return dx


def batch_norm(plan: Plan, x: Tensor, scale: Tensor, offset: Tensor, *, eps: float) -> Results:
    x, (rows, columns), working = contiguous(plan, x), x.shape, wide(x.dtype)
    grid, tiling = _tiles(x)
    counts = plan.empty((tiling.tiles_down,), working)
    sums, squares = (plan.empty((tiling.tiles_down, columns), working) for _ in range(2))
    plan.launch("tile_moments", grid, tiling, x, counts, sums, squares)
    grid, tiling = by_tiles(1, tiling.tiles_down, columns, working, whole=True)
    mean, variance = (plan.empty((columns,), working) for _ in range(2))
    plan.launch("merge_moments", grid, tiling, counts, sums, squares, mean, variance, rows)
    y = computed("batch_norm", x.dtype, x, mean, variance, scale, offset, working.type(eps))
    return y, mean, variance


def batch_norm_grad(
    plan: Plan, g: Tensor, x: Tensor, scale: Tensor, offset: Tensor, *results: Tensor, eps: float
) -> Results:
    g, x, mean, variance = (contiguous(plan, each) for each in (g, x, *results[1:]))
    d_offset, d_scale = _affine_grads(plan, g, x, mean, variance, eps, by_row=False)
    numbers = map(mean.dtype.type, (eps, 1 / max(x.shape[0], 1)))
    dx = computed(
        "batch_norm_grad", x.dtype, g, x, mean, variance, scale, d_offset, d_scale, *numbers
    )
    return dx, stored(plan, cast(d_scale, scale.dtype)), stored(plan, cast(d_offset, offset.dtype))


def _affine_grads(
    plan: Plan, g: Tensor, x: Tensor, mean: Tensor, variance: Tensor, eps: float, by_row: bool
) -> tuple[Tensor, Tensor]:
    """The wide gradients of the offset and the scale. The statistics are `by_row` or by column."""
    grid, tiling = _tiles(x)
    sums = plan.empty((2, tiling.tiles_down, tiling.columns), mean.dtype)
    plan.launch("affine_grads", grid, tiling, g, x, mean, variance, sums, by_row, eps)
    totals = reduce_middle("Sum", plan, sums, mean.dtype, last=True).pick(0, axis=1)
    return totals.pick(0), totals.pick(1)


COMPOSITES: dict[str, Planner] = {
    planner.__name__: planner
    for planner in (
        batch_norm,
        batch_norm_grad,
        layer_norm,
        layer_norm_grad,
        rms_norm,
        rms_norm_grad,
        shrink_rows,
        shrink_rows_grad,
    )
}
