"""Pack documents into rows of one length."""

from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, change_recipes, having
from databundle.pipes.special_ids import choose_pad_id
from databundle.recipe.followers import followers_of
from databundle.recipe.moves import Packing
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.tables.bundle import DataBundle

METHODS = ("concat", "best-fit")


class Pack(Pipe):
    """Makes rows of exactly `seq_length` ids, losing none.

    Only they, their per-token fields and `document_lengths` remain.

    "concat" joins all the documents and cuts wherever a row is full; only the last row is padded.
    "best-fit" cuts only documents that are longer than a row, uses their pieces to fill gaps, and pads the rest.
    Conversations take "best-fit" only, and are never cut: one that is longer than a row is an error.
    """

    def __init__(
        self, seq_length: int, method: str = "concat", pad_token: str | None = None, field_name: str = "input_ids"
    ) -> None:
        if method not in METHODS:
            raise UsageError(f"--pack is one of {METHODS}, not {method!r}.")
        if not isinstance(seq_length, int) or not 0 < seq_length < 2**31:
            raise UsageError(f"--pack needs a positive --seq-length, such as 2048, not {seq_length!r}.")
        self._seq_length = seq_length
        self._method = method
        self._pad_token = pad_token
        self._field = field_name

    def process(self, data_bundle: DataBundle) -> DataBundle:
        field = self._field
        for known in (recipe_of(dataset).schema[field] for dataset in having(data_bundle, field).values()):
            if known.packed_length or known.pad is not None:
                raise UsageError(f"{field!r} is padded or packed already, and packing would keep that padding.")
            if known.train_on and self._method == "concat":
                raise UsageError("--pack concat would split conversations over rows. Use --pack best-fit.")
        pad_id = choose_pad_id(data_bundle, field, self._pad_token)

        def pack(recipe: Recipe) -> Recipe:
            followers, whole = followers_of(recipe, field), bool(recipe.schema[field].train_on)
            return recipe.then(Packing(self._method, self._seq_length, field, pad_id, followers, whole))

        return change_recipes(data_bundle, field, pack)
