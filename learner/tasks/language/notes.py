"""Says in words what a user may not expect of a language task's rows and tokens."""

from collections.abc import Iterator

from skerry.common.errors import listed
from skerry.learner.artifacts.base import Base
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.tokenized import Encoder


def of_rows(training: Dataset, held_out: Dataset | None) -> Iterator[str]:
    paths, summary = training.cache.paths, training.cache.summary
    if summary.left:
        yield f"These columns or keys are not trained on: {listed(summary.left)}."
    plain = [paths[index].name for index in summary.plain_files]
    if plain and len(plain) < len(paths):
        yield f"Beside the rows, these files are trained as plain text: {listed(plain)}."
    if empty := [path.name for path, rows in zip(paths, summary.rows, strict=True) if not rows]:
        yield f"These files have no rows: {listed(empty)}."
    if "input_ids" in summary.shapes:
        yield "Rows are tokenized already. Their input_ids and labels are taken as they are."
    if held_out and (shared := held_out.count_among(training.cache)):
        yield (
            f"{shared:,} of the {len(held_out):,} held-out rows are also training rows, so the "
            "held-out loss is too hopeful."
        )


def of_tokens(base: Base, encoder: Encoder) -> Iterator[str]:
    """Some of these notes cover only the rows that the encoder has seen so far."""
    for feature in sorted(encoder.notes):
        yield f"The chat template does not support {feature}."
    if lost := sorted(encoder.left_out):
        yield f"The chat template leaves this out of some rows: {listed(lost)}."
    if True in encoder.framed:
        yield "Rows that are in the chat template's format already are taken as they are."
    if False in encoder.framed:
        yield (
            "Some prompts seem to be in a chat format already, and are framed again. To take "
            "them as they are, set `data.chat_template: none`."
        )
    if new := [*base.vocabulary.markers, *base.vocabulary.words]:
        yield f"These tokens are new to the model, and their embeddings train: {listed(new)}."
    name = encoder.tokenizer.convert_ids_to_tokens
    for stop, closing in encoder.closing.items():
        yield (
            f"After a last {name(stop)} the adapter also learns {name(closing)}, at which the base "
            "model's generation config stops."
        )
    for stays_text, fate in ((True, "stay text"), (False, "are read as those tokens")):
        if typed := sorted(token for token, stays in encoder.typed.items() if stays == stays_text):
            yield f"Special tokens that are typed in the rows {fate}: {listed(typed)}."
    added = encoder.tokenizer.added_tokens_decoder.items()
    if beyond := [token.content for index, token in added if index >= encoder.embedding_rows]:
        yield (
            f"The embedding lacks these tokens, and a row with one is dropped: {listed(beyond)}. "
            "List them in model.add_tokens to train them."
        )
