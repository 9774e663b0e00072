"""Text becomes token ids."""

import os
from dataclasses import replace

from databundle.arrays.schema import IDS, Field
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.pipes.encoding import Encode, EncodeInputs, Options
from databundle.pipes.pipe import Pipe, change_recipes
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer
from databundle.tokenizers.conversion import TokenizerObject
from databundle.tokenizers.tokenizer import ENGINES, SPECIAL_STRINGS, check_choice

_EMPTY_RULES = ("drop", "megatron", "neox")


class Tokenize(Pipe):
    """Encodes a field of text, or of lists of texts (a document of several sequences), and sets its vocabulary.

    `special_tokens=False` leaves out what the tokenizer's template adds, and `add_bos` starts each sequence with
    BOS unless the template does. `special_strings` says what becomes of text that spells a special token: "match",
    "text" or "error". `join_with` makes one sequence of a list. `empty_documents` is "drop", or the rule of
    "megatron" or "neox".

    `attention_mask=True` adds that field. `pair_field_name` joins a second text to the first, and adds
    `token_type_ids`. `is_split_into_words=True` makes one sequence of a list of words, and adds `word_ids`.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Tokenizer | TokenizerObject,
        *,
        field_name: str = "text",
        new_field_name: str = "input_ids",
        pair_field_name: str | None = None,
        is_split_into_words: bool = False,
        attention_mask: bool = False,
        engine: str = "auto",
        add_bos: bool = False,
        special_tokens: bool = True,
        special_strings: str = "match",
        empty_documents: str = "drop",
        join_with: str | None = None,
        num_proc: int | None = None,
    ) -> None:
        check_choice("engine", engine, ENGINES)
        check_choice("special_strings", special_strings, SPECIAL_STRINGS)
        check_choice("empty_documents", empty_documents, _EMPTY_RULES)
        if is_split_into_words and join_with is not None:
            raise UsageError("is_split_into_words keeps the words apart, and join_with joins them. Give only one.")
        self.tokenizer = tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
        options = Options(
            *(field_name, new_field_name, engine, add_bos, special_tokens, special_strings, empty_documents, join_with),
            *(pair_field_name, bool(is_split_into_words), bool(attention_mask)),
        )
        head, tail = tokenizer.template if special_tokens else ((), ())
        pair = None if pair_field_name is None else tokenizer._model.pair_template(special_tokens)
        if pair:
            head, tail = pair.head, pair.tail
        if add_bos:
            bos = tokenizer.cls_id if tokenizer.bos_id is None else tokenizer.bos_id
            if bos is None:
                raise UsageError(f"The tokenizer {tokenizer.name} has no BOS token. Leave out --add-bos.")
            head = head if bos in head else (bos, *head)
        eod = tokenizer.eod_id if tail[-1:] == (tokenizer.eod_id,) else None
        made = Field(IDS, field_name, field_name, vocabulary=tokenizer.fingerprint, head=head, tail=tail, eod=eod)
        if pair:
            made, pair = replace(made, middle=pair.middle), pair.starting_with(head)
        stage = EncodeInputs if pair or is_split_into_words else Encode
        self._stage = stage(tokenizer, options, made, pair, num_proc)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        options = self._stage.options

        def encode(recipe: Recipe) -> Recipe:
            if missing := [name for name in self._stage.reads if name not in recipe.schema]:
                raise UsageError(f"A split lacks the field {missing[0]!r}. Its fields are {recipe.fields()}.")
            return recipe.then(self._stage)

        change_recipes(data_bundle, options.field_name, encode)
        data_bundle.vocabs[options.new_field_name] = TokenVocabulary(self.tokenizer)
        if options.is_split_into_words and self.tokenizer._model.glues_words:
            log.warning(
                "%s puts no space before a word, so each is encoded as if it continued the last. "
                "Give Tokenize the result of AutoTokenizer.from_pretrained(name, add_prefix_space=True).",
                self.tokenizer.name,
            )
        return data_bundle

    def __repr__(self) -> str:
        return f"Tokenize({self.tokenizer.name!r})"
