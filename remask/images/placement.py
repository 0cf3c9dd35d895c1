"""Where a prompt's images stand, and what they change in a batch and in the prefix cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from remask.forward import ForwardBatch, ImageInputs
from remask.images.pictures import Picture
from remask.models.vision import QwenVision, Vision


class PromptImages:
    """Its arrays have an entry for each slot of the prompt, and a last one for all later slots."""

    def __init__(
        self,
        vision: Vision,
        prompt: Sequence[int],
        pictures: Sequence[Picture],
        embeddings: Sequence[np.ndarray],
    ) -> None:
        self._input_id, self._embeddings = vision.input_id, embeddings
        self.width = embeddings[0].shape[1]
        keys = np.array(prompt, np.int64)
        every = np.flatnonzero(keys == vision.placeholder)
        self._slots = np.split(every, np.cumsum([len(each) for each in embeddings])[:-1])
        self._shifts = np.zeros((len(prompt) + 1, 3), np.int64)
        self._two_way: list[range] = []
        for picture, slots in zip(pictures, self._slots, strict=True):
            keys[slots] = ~np.resize(
                np.frombuffer(picture.digest, np.uint32) >> 1, len(slots)
            ).astype(int)
            if vision.widest_two_way:
                self._two_way.append(range(slots[0], slots[-1] + 1))
            if isinstance(vision, QwenVision):
                grid = vision.tokens_of(picture.tiling.tile)
                places = np.indices((1, *grid)).reshape(3, -1).T
                self._shifts[slots] += places - np.arange(len(slots))[:, None]
                self._shifts[slots[-1] + 1 :] += max(grid) - len(slots)
        # Two images of one size have the same tokens. So the prefix cache goes by these, in which
        # negative numbers from an image's digest stand for its placeholders.
        self.keys: list[int] = keys.tolist()

    def two_way_at(self, slot: int) -> range | None:
        """The slots of the image that holds this one, if its tokens all see each other."""
        return next((each for each in self._two_way if slot in each), None)

    def fill(
        self, batch: ForwardBatch, index: int, images: ImageInputs, rows: list[np.ndarray]
    ) -> None:
        """Write the part of the batch's pass `index`, and append its embeddings to `rows`."""
        first, last = batch.starts[index : index + 2]
        start, end = batch.lengths[index] - (last - first), batch.lengths[index]
        images.rope_shifts[first:last] = self._shifts.take(range(start, end), 0, mode="clip")
        for slots, embeddings in zip(self._slots, self._embeddings, strict=True):
            if start <= slots[-1] and slots[0] < end:
                own = slice(*slots.searchsorted([start, end]))
                at = slots[own] - start + first
                images.image_rows[at] = sum(map(len, rows)) + np.arange(len(at))
                rows.append(embeddings[own])
                batch.input_ids[at] = self._input_id
                if self._two_way:
                    batch.visible_until[at] = slots[-1] + 1


def with_images(batch: ForwardBatch, of_sequences: Sequence[PromptImages | None]) -> ForwardBatch:
    """It takes the batch's arrays over. `of_sequences` has an entry for each of its passes."""
    if not (present := {index: each for index, each in enumerate(of_sequences) if each}):
        return batch
    hidden = next(iter(present.values())).width
    images = ImageInputs.of_text(len(batch.input_ids), hidden)
    rows = [images.image_embeddings]
    for index, each in present.items():
        each.fill(batch, index, images, rows)
    return replace(batch, images=images._replace(image_embeddings=np.concatenate(rows)))
