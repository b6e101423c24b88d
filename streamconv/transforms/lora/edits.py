"""What an adapter does to one tensor, and the recipe that results."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from streamconv.core import reshape
from streamconv.core.dtypes import F32
from streamconv.core.ops.elementwise import Affine
from streamconv.core.ops.lora import LowRank
from streamconv.core.tensors import Computed, Op, Part, Recipe
from streamconv.core.views import Axis, Shape, View, identity, whole
from streamconv.hf.catalogue import RowRange, Slot
from streamconv.model.adapter.keys import Factors, TrainedTokens


class LoraProduct(Struct, frozen=True, kw_only=True):
    """A module's factors, and how they lie against its weight."""

    factors: Factors
    target: str  # what the adapter's config calls it: the module, or its parameter
    rank: int
    scale: float
    transposed: bool  # the weight is (in, out)
    experts: int | None = None  # of a stack of matrices
    grouped: bool = False  # each expert has a run of B's columns, where PEFT gives it every n-th

    def of(self, expert: int | None) -> tuple[Recipe, Recipe]:
        """The two matrices whose product is added. An expert has a run of A's rows, and as many columns of B."""
        a, b = reshape.flattened(self.factors.a), reshape.flattened(self.factors.b)
        if self.experts and expert is not None:
            a = reshape.rows(a, expert * self.rank, (expert + 1) * self.rank)
            first, step = (expert * self.rank, 1) if self.grouped else (expert, self.experts)
            columns = Axis(base=1, step=step, size=self.rank)
            b = reshape.viewed(b, View((0, first), (Axis(base=0, step=1, size=b.shape[0]), columns)))
        return (a.transposed(), b.transposed()) if self.transposed else (b, a)


class TensorEdit(Struct, frozen=True, kw_only=True):
    """Each field is applied to what those before it give."""

    shared: Recipe | None = None  # takes its place, and that of all that is tied to it
    own: Recipe | None = None  # takes its place alone
    tokens: TrainedTokens | None = None
    product: LoraProduct | None = None
    by_expert: dict[int, LoraProduct] = {}  # in place of `product`, where each expert of a stack was a module
    addend: tuple[Recipe, float] | None = None  # to a bias, with its scale
    factor: float = 1

    def shape(self, before: Shape) -> Shape:
        """That of the tensor after this edit."""
        replacement = self.own or self.shared
        shape = replacement.shape if replacement else before
        if self.tokens and self.tokens.rows and shape:
            return max(shape[0], max(self.tokens.rows) + 1), *shape[1:]
        return shape


def edited(recipe: Recipe, edit: TensorEdit, share: RowRange | None = None) -> Recipe:
    """The tensor after the edit; or, of a tensor in memory that is stored in pieces, the `share` that `recipe` is."""
    if replacement := edit.own or edit.shared:
        recipe = replace(_share_of(replacement, share), name=recipe.name, dtype=recipe.dtype)
    if edit.tokens:
        recipe = _with_tokens(recipe, edit.tokens)
    if edit.product and edit.product.experts and (share is None or share.expert is None):
        members = (reshape.member(recipe, expert) for expert in range(edit.product.experts))
        recipe = reshape.stacked([_with_product(each, edit.product, n, None) for n, each in enumerate(members)])
    elif edit.product:
        recipe = _with_product(recipe, edit.product, share.expert if share else None, share)
    elif edit.by_expert:
        experts = [reshape.member(recipe, expert) for expert in range(recipe.shape[0])]
        for expert, product in edit.by_expert.items():
            experts[expert] = _with_product(experts[expert], product, None, None)
        recipe = reshape.stacked(experts)
    if edit.addend:
        addend, scale = edit.addend
        recipe = _computed(recipe, Affine(_share_of(addend, share), scale, _unrounded(recipe), verb="merge LoRA"))
    if edit.factor != 1:
        recipe = _computed(recipe, Affine(recipe, edit.factor))
    return recipe


def edited_shares(tensors: Mapping[str, Recipe], slot: Slot, edit: TensorEdit) -> dict[str, Recipe]:
    """The stored tensors that loading joins into the slot, or splits it from, after the edit."""
    changed = {}
    for share in slot.shares:
        stored = tensors[share.stored]
        piece = edited(reshape.rows(stored, share.at, share.at + share.stop - share.start), edit, share)
        changed[share.stored] = piece if piece.shape == stored.shape else reshape.with_rows(stored, {share.at: piece})
    return changed


def _share_of(recipe: Recipe, share: RowRange | None) -> Recipe:
    if share is None:
        return recipe
    if share.expert is not None:
        recipe = reshape.member(recipe, share.expert)
    return reshape.rows(recipe, share.start, share.stop)


def _with_tokens(matrix: Recipe, tokens: TrainedTokens) -> Recipe:
    """Tokens that follow each other in both tensors make one run."""
    runs: dict[int, Recipe] = {}
    first = 0
    for end, row in enumerate(tokens.rows, 1):
        if end == len(tokens.rows) or tokens.rows[end] != row + 1:
            runs[tokens.rows[first]] = reshape.rows(tokens.values, first, end)
            first = end
    return reshape.with_rows(matrix, runs)


def _with_product(weight: Recipe, product: LoraProduct, expert: int | None, share: RowRange | None) -> Recipe:
    left, right = product.of(expert)
    magnitudes = product.factors.magnitudes
    magnitudes = magnitudes and _as_vector(magnitudes)
    if share:
        left = reshape.rows(left, share.start, share.stop)
        magnitudes = magnitudes and reshape.rows(magnitudes, share.start, share.stop)
    matrix = reshape.flattened(weight)
    op = LowRank(_unrounded(matrix), left, right, product.scale, magnitudes, output_axis=int(product.transposed))
    return reshape.unflattened(_computed(matrix, op), weight.shape)


def _as_vector(recipe: Recipe) -> Recipe:
    """Without the axes of size 1 that a convolution's magnitudes have."""
    view = whole(recipe.shape)
    return reshape.viewed(recipe, View(view.start, (max(view.axes, key=lambda axis: axis.size),)))


def _unrounded(recipe: Recipe) -> Recipe:
    """In a dtype that holds the values of all of its parts, so that the sum is the only rounding."""
    dtypes = {part.tensor.dtype for part in recipe.parts}
    return replace(recipe, dtype=dtypes.pop() if len(dtypes) == 1 else F32)


def _computed(base: Recipe, op: Op) -> Recipe:
    """Its part has a name of its own, since a recipe may also hold untouched rows of the same stored tensor."""
    source = f"{base.parts[0].name if base.parts else base.name} with its LoRA"
    return replace(base, parts=(Part(source, Computed(base.shape, op), identity(base.shape)),), zeros=0)
