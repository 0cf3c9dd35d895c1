"""A draft head's `Selection` on a device, inside the step's CUDA graph.

Every sequence has a whole block of rows. All blocks' first rows are sampled together, then their
second rows, and so on.
"""

import torch
from torch import Tensor

from remask.program.ops import Selection
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import Kernels, results
from remask.runtimes.kernels.arguments import RowInputs, StepInputs
from remask.sampling import EXCLUDED


class Selector:
    def __init__(
        self, selection: Selection, weights: DeviceWeights, kernels: Kernels, vocab: int
    ) -> None:
        self._selection, self._kernels, self._vocab = selection, kernels, vocab
        s, self._ids = selection, None
        if s.id_offsets:
            offsets = weights.in_fp32(s.id_offsets).long()
            self._ids = offsets + torch.arange(s.width, device=offsets.device)
        names = s.predecessors, s.successors, s.projection, s.confidence, s.confidence_bias
        self._weights = [weights.optional(name) for name in names]

    def __call__(self, output: Tensor, inputs: StepInputs, table: Tensor) -> None:
        """Fill the rows of `table` that belong to whole blocks."""
        s, (predecessors, successors, projection, confidence, bias) = self._selection, self._weights
        if not (blocks := len(output) // s.rows):
            return
        output, table = (x[: blocks * s.rows].unflatten(0, (blocks, -1)) for x in (output, table))
        words = torch.stack([each[: blocks * s.rows].view(torch.int32) for each in inputs.by_row])
        by_place = words.unflatten(1, (blocks, -1)).permute(2, 0, 1).contiguous()
        anchors = (inputs.by_row.logit_indices[:: s.rows][:blocks] - int(s.skips_anchor)).clamp(0)
        previous = inputs.by_position.input_ids.index_select(0, anchors)
        for place, fields in enumerate(by_place):
            scores, hidden = output[:, place].tensor_split([s.width], 1)
            query = hidden[:, :0]
            if predecessors is not None and successors is not None:
                query = predecessors.index_select(0, previous)
                scaled = query if projection is None else query * (hidden @ projection.T)
                scores = self._best_of(scores) + scaled @ successors.T
            if self._ids is not None:
                every = scores.new_full((blocks, self._vocab), EXCLUDED)
                scores = every.index_copy_(1, self._ids, scores)
            by_row = RowInputs(
                *(x.view(y.dtype) for x, y in zip(fields, inputs.by_row, strict=True))
            )
            own = table[:, place]
            self._kernels.sampling(scores.contiguous(), by_row, inputs.heap, own)
            previous = own[:, 0].int().clamp(0, self._vocab - 1)  # a padding row has any number
            if confidence is not None and bias is not None:
                both = torch.cat([hidden, query], 1)[:, : confidence.shape[1]]
                own[:, results.OUTCOME] = (both @ confidence[0] + bias).sigmoid()
            if table.shape[2] > results.SOFT_EMBEDDING:
                own[:, results.SOFT_EMBEDDING :] = hidden

    def _best_of(self, scores: Tensor) -> Tensor:
        if not (count := min(self._selection.top_k, scores.shape[1])):
            return scores
        best, ids = scores.topk(count)
        return torch.full_like(scores, EXCLUDED).scatter_(1, ids, best)
